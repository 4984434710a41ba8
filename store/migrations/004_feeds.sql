-- What it takes to read a reject again: the format that its header named, which of its items are stored already, and
-- the time that stands in for an absent one.
alter table ticklane_private.rejects add format text, add done int4[], add time_ns int8, add ticks int4 not null default 1;

-- Positions in the ledger are of a generation, which rises when a topic's offsets have started again.
create table ticklane_private.leases (
    name text primary key,
    token int8 not null,
    generation int4 not null
);

create table ticklane_private.symbols (
    source text not null,
    symbol text not null,
    target text not null,
    primary key (source, symbol)
);

-- One row, which changes with every edit of the symbols.
create table ticklane_private.symbols_version (version uuid not null);
insert into ticklane_private.symbols_version values (gen_random_uuid());
