alter table ticklane_private.series add description text, add tick_size float8;
alter table ticklane_private.rejects add position text;

-- What became of each path.
create table ticklane_private.files (
    source text not null,
    path text not null,
    state text not null,
    reason text,
    size int8 not null,
    modified_ns int8 not null,
    rows int8 not null,
    stored int8 not null,
    passed int8 not null,
    rejected int8 not null,
    updated_ns int8 not null,
    primary key (source, path)
);

-- Content that has been loaded, under whatever name. lanes/loading.py explains a record and its spans.
create table ticklane_private.loads (
    id int4 generated always as identity primary key,
    source text not null,
    head bytea not null,
    path text not null,
    arrival int8 not null,
    rows int8 not null,
    finished boolean not null,
    record bytea not null,
    spans bytea not null
);
create index on ticklane_private.loads (head);
create index on ticklane_private.loads using hash (path);

-- How far each share of the series has stored a load. It is written with the ticks.
create table ticklane_private.marks (
    load int4 not null,
    share text not null,
    position int8 not null,
    stored int8 not null,
    refused int8 not null,
    primary key (load, share)
);

-- The parts of gaps that files have filled, for one series' trades or quotes.
create table ticklane_private.fills (
    series int8 not null,
    gap int8 not null,
    kind text not null,
    from_ns int8 not null,
    to_ns int8 not null,
    primary key (series, gap, kind, from_ns, to_ns)
);
create index on ticklane_private.fills (gap);

-- Bars from files. They stand in wherever ticks have made no candle. A daily one starts at midnight UTC of its date.
create table ticklane_private.bars (
    series int8 not null, start_ns int8 not null,
    open float8, high float8, low float8, close float8, volume float8, count int8,
    load int4 not null, kind int2 not null, daily boolean not null,
    point text collate "C" not null,
    primary key (series, point, kind, daily, start_ns)
);

create view ticklane.files as
select source, path, state, rows, stored, passed, rejected, reason, size, ticklane_private.to_time(updated_ns) as updated
from ticklane_private.files;

create or replace view ticklane.series as
select source || ':' || symbol as series, source, symbol, class, subject,
    ticklane_private.to_time(first_ns) as first_seen, ticklane_private.to_time(last_ns) as last_seen,
    description, tick_size
from ticklane_private.series;

create or replace view ticklane.rejects as
select ticklane_private.to_time(arrival) as time, source, reason, body, position from ticklane_private.rejects;

-- A part of a gap is left out once it is filled for every series that it concerns.
create or replace view ticklane.gaps as
select ticklane_private.to_time(from_ns) as "from", ticklane_private.to_time(to_ns + 999) as "to",
    source, symbol, reason, count, from_ns, to_ns
from (
    select from_ns, to_ns, source, symbol, reason, count from ticklane_private.gaps g
    where not exists (select from ticklane_private.fills where gap = g.id)
    union all
    select lower(part), upper(part), source, symbol, reason, case when part = int8range(from_ns, to_ns) then count end
    from (select * from ticklane_private.gaps where id in (select gap from ticklane_private.fills) offset 0) g
    cross join lateral unnest(int8multirange(int8range(from_ns, to_ns)) - (
        select range_intersect_agg(coalesce((
            select range_agg(int8range(f.from_ns, f.to_ns)) from ticklane_private.fills f
            where (f.series, f.gap, f.kind) = (s.id, g.id, k.kind)), '{}'))
        from ticklane_private.series s, (values ('trades'), ('quotes')) as k (kind)
        where s.source = coalesce(g.source, s.source) and s.symbol = coalesce(g.symbol, s.symbol))) as part
    union all
    select first_ns, expired_ns, source, symbol, 'expired', null from ticklane_private.series
    where first_ns < expired_ns
) as every_gap;

create view ticklane.bars as
select ticklane_private.to_time(b.start_ns) as time, b.start_ns as time_ns, s.source, s.symbol,
    nullif(b.point, '') as point, case b.kind when 0 then 'trade' else 'mid' end as "of",
    b.open, b.high, b.low, b.close, b.volume, b.count, case when b.daily then '1d' else '1m' end as "interval"
from ticklane_private.bars b join ticklane_private.series s on s.id = b.series;

create or replace view ticklane.candles as
select ticklane_private.to_time(c.start_ns) as time, c.start_ns as time_ns, s.source, s.symbol,
    nullif(c.point, '') as point, c."of", c.open, c.high, c.low, c.close, c.volume, c.count
from (
    select m.series, m.point, m.start_ns, k.* from ticklane_private.minutes m cross join lateral (values
        ('trade', trade_open, trade_high, trade_low, trade_close, coalesce(risen, sized, 0), trade_count),
        ('mid', mid_open, mid_high, mid_low, mid_close, 0, mid_count)
    ) as k ("of", open, high, low, close, volume, count)
    where k.count > 0
    union all
    select series, point, start_ns, case kind when 0 then 'trade' else 'mid' end, open, high, low, close, volume, count
    from ticklane_private.bars b where not daily and not exists (select from ticklane_private.minutes m
        where (m.series, m.point, m.start_ns) = (b.series, b.point, b.start_ns)
            and case b.kind when 0 then m.trade_count else m.mid_count end > 0)
) c join ticklane_private.series s on s.id = c.series;
