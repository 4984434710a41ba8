-- The session under which a series' levels were made.
alter table ticklane_private.series add layout int8;

-- The span of the ticks that this writer has stored, but not yet its candles. Recovery folds them in.
alter table ticklane_private.batches add unsaved_from_ns int8, add unsaved_to_ns int8;

-- The points of each series, with '' for none, and the parts that each has had: trades, bids, asks, totals.
create table ticklane_private.points (
    series int8 not null,
    point text not null,
    parts int8 not null,
    primary key (series, point)
);

-- One-minute candles. lanes/candle.py explains the columns.
create table ticklane_private.minutes (
    series int8 not null, start_ns int8 not null,
    trade_open float8, trade_high float8, trade_low float8, trade_close float8,
    mid_open float8, mid_high float8, mid_low float8, mid_close float8,
    sized float8, sized_value float8, risen float8, risen_value float8,
    total float8, fallen float8, fallen_price float8,
    trade_count int8, trade_open_ns int8, trade_open_seq int8, trade_open_arrival int8,
    trade_close_ns int8, trade_close_seq int8, trade_close_arrival int8,
    mid_count int8, mid_open_ns int8, mid_open_seq int8, mid_open_arrival int8,
    mid_close_ns int8, mid_close_seq int8, mid_close_arrival int8,
    total_ns int8, arrival int8,
    point text collate "C" not null,
    primary key (series, point, start_ns)
) with (fillfactor = 90);

-- Longer candles, of each kind, for the days that are not in `unrolled`.
create table ticklane_private.levels (
    series int8 not null, start_ns int8 not null,
    open float8, high float8, low float8, close float8, volume float8, value float8, count int8,
    level int2 not null, kind int2 not null,
    point text collate "C" not null,
    primary key (series, point, level, kind, start_ns)
);

-- UTC days, counted from 1970, whose minutes have changed since their levels were made.
create table ticklane_private.unrolled (
    series int8 not null,
    day int8 not null,
    point text collate "C" not null,
    primary key (series, point, day)
);
create index on ticklane_private.unrolled (day);

create view ticklane.candles as
select ticklane_private.to_time(m.start_ns) as time, m.start_ns as time_ns, s.source, s.symbol,
    nullif(m.point, '') as point, k.*
from ticklane_private.minutes m
join ticklane_private.series s on s.id = m.series
cross join lateral (values
    ('trade', trade_open, trade_high, trade_low, trade_close, coalesce(risen, sized, 0), trade_count),
    ('mid', mid_open, mid_high, mid_low, mid_close, 0, mid_count)
) as k ("of", open, high, low, close, volume, count)
where k.count > 0;
