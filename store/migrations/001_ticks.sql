create schema if not exists ticklane;

create function ticklane_private.to_time(ns int8) returns timestamptz
language sql stable parallel safe
return to_timestamp(0) + (ns - (ns % 1000 + 1000) % 1000) / 1000 * interval '1 microsecond';

create function ticklane_private.to_ns(at timestamptz, nanos int2) returns int8
language sql stable parallel safe
return (extract(epoch from at) * 1000000)::int8 * 1000 + coalesce(nanos, 0);

-- An id is a hash of source:symbol, so a daemon knows it without asking. Ticks before expired_ns have been removed.
create table ticklane_private.series (
    id int8 primary key,
    source text not null,
    symbol text not null,
    class text not null,
    subject text not null,
    first_ns int8,
    last_ns int8,
    expired_ns int8,
    updated timestamptz not null default now(),
    unique (symbol, source)
) with (fillfactor = 70);

-- Wide columns come first, so that a row has no padding. `nanos` holds what `time` cannot.
do $$
declare
    timescale constant boolean := exists (select from pg_extension where extname = 'timescaledb');
begin
    execute 'create table ticklane_private.ticks (
        time timestamptz not null, series int8 not null, arrival int8 not null, seq int8,
        price float8, size float8, bid float8, ask float8, bid_size float8, ask_size float8, total_volume float8,
        nanos int2, buy boolean, point text
    )' || case when timescale then '' else ' partition by range (time)' end;
    if timescale then
        perform create_hypertable(
            'ticklane_private.ticks', 'time', chunk_time_interval => interval '1 day', create_default_indexes => false
        );
    end if;
end $$;
create index on ticklane_private.ticks (series, time) with (deduplicate_items = off);

-- The ledger: one row for each batch, in the batch's own transaction. A writer is an instance and a lane.
create table ticklane_private.batches (
    instance text not null,
    lane int2 not null,
    number int8 not null,
    epoch int8 not null,
    input text not null,
    position int8,
    ticks int4,
    from_ns int8,
    to_ns int8,
    committed timestamptz not null default now(),
    primary key (instance, lane, number)
);
create index on ticklane_private.batches (instance, number) where input = 'start';

-- Each instance's heartbeat. Every tick before safe_ns is stored, or lies in a gap.
create table ticklane_private.instances (
    name text primary key,
    epoch int8 not null,
    safe_ns int8 not null,
    stopped boolean not null
);

create table ticklane_private.gaps (
    id int8 primary key,
    from_ns int8 not null,
    to_ns int8 not null,
    reason text not null,
    source text,
    symbol text,
    count int8
);
create index on ticklane_private.gaps (to_ns);

create table ticklane_private.rejects (
    arrival int8 primary key,
    source text not null,
    reason text not null,
    body bytea not null
);

create table ticklane_private.events (
    time_ns int8 not null,
    instance text not null,
    level text not null,
    message text not null,
    primary key (time_ns, instance)
);

create view ticklane.ticks as
select t.time, ticklane_private.to_ns(t.time, t.nanos) as time_ns, s.source, s.symbol, t.point, t.price, t.size,
    case t.buy when true then 'buy' when false then 'sell' end as side,
    t.bid, t.ask, t.bid_size, t.ask_size, t.total_volume, t.seq, t.arrival
from ticklane_private.ticks t left join ticklane_private.series s on s.id = t.series;

create view ticklane.series as
select source || ':' || symbol as series, source, symbol, class, subject,
    ticklane_private.to_time(first_ns) as first_seen, ticklane_private.to_time(last_ns) as last_seen
from ticklane_private.series;

-- "to" is rounded up, so that it stays past the last missing tick.
create view ticklane.gaps as
select ticklane_private.to_time(from_ns) as "from", ticklane_private.to_time(to_ns + 999) as "to",
    source, symbol, reason, count, from_ns, to_ns
from (
    select from_ns, to_ns, source, symbol, reason, count from ticklane_private.gaps
    union all
    select first_ns, expired_ns, source, symbol, 'expired', null from ticklane_private.series
    where first_ns < expired_ns
) as every_gap;

create view ticklane.rejects as
select ticklane_private.to_time(arrival) as time, source, reason, body from ticklane_private.rejects;

create view ticklane.events as
select ticklane_private.to_time(time_ns) as time, instance, level, message from ticklane_private.events;
