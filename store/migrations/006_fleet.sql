-- One row. `identity` names this store on the broker. `plan` is the newest that a writer has heard of, and `flip`
-- counts the changes of who writes what.
create table ticklane_private.fleet (
    identity text not null,
    version int8 not null default 0,
    flip int8 not null default 0,
    plan bytea
);
insert into ticklane_private.fleet values (left(replace(gen_random_uuid()::text, '-', ''), 12));

-- Each assignment that has ended, with how far its instances had stored the durable tier while that still matters.
create table ticklane_private.reigns (
    flip int8 primary key,
    assignment bytea,
    positions jsonb
);

-- The assignment for SQL. A key is a series, a source or *, and `earlier` is who has it until a move has ended.
create table ticklane_private.assigned (
    key text primary key,
    owner text not null,
    earlier text not null
);

-- Ticks that an instance held for a series that another writes, each as a frame of a spill file.
create table ticklane_private.letters (
    id int8 generated always as identity primary key,
    owner text not null,
    lane int4 not null,
    ticks int4 not null,
    frame bytea not null
);
alter table ticklane_private.letters alter frame set storage external;

alter table ticklane_private.series add rate float4, add metadata jsonb;

-- The series that are paused or retired.
create table ticklane_private.statuses (
    source text not null,
    symbol text not null,
    status text not null,
    since_ns int8 not null,
    primary key (source, symbol)
);

alter table ticklane_private.fleet add in_clickhouse boolean not null default false;

-- The ledger's rows for ClickHouse: inserts that are not confirmed yet, and removals whose candles are not mended yet.
create table ticklane_private.inserts (
    batch int8 primary key,
    instance text not null,
    days int8[] not null
);
create table ticklane_private.removals (
    series int8 not null,
    point text not null,
    from_ns int8 not null,
    to_ns int8 not null
);

-- An empty view would pass for a history without ticks.
create function ticklane_private.elsewhere() returns boolean language plpgsql immutable as $$
begin
    raise 'The ticks are in ClickHouse. Query the view ticklane.ticks there.';
end $$;
