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
