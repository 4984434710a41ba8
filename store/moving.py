"""Which store has the ticks, and moving them from PostgreSQL to ClickHouse."""

import itertools
import secrets
from collections.abc import Callable

import numpy as np

from lanes.policy import Policy
from lanes.reading import Order, Query
from lanes.table import Name, SeriesTable
from lanes.tick import VALUES, Ticks, join
from lanes.units import DAY
from store import minutes, ticks, views
from store.clickhouse_table import DAY_OF, Client, to_arrow
from store.errors import StoreRefusedError
from store.schema import Connection, day_start, drop_day, hold, lock, scalar, stored_days

_ROWS_AT_ONCE, _SERIES_AT_ONCE = 250_000, 20_000
_MOVED = "This store's ticks are in ClickHouse. Pass that as --ticks-store."


def _state(connection: Connection, client: Client | None) -> tuple[str, bool]:
    [(identity, has_moved)] = connection.execute("select identity, in_clickhouse from ticklane_private.fleet")
    if has_moved and not client:
        raise StoreRefusedError(_MOVED)
    if client and (found := client.identity()) != identity and (found or has_moved):
        raise StoreRefusedError(
            "That ClickHouse database has the ticks of another store. Name a new one in --ticks-store."
            if found
            else "This store's ticks are in another ClickHouse database. Pass that as --ticks-store."
        )
    return identity, has_moved


def _mark_moved(connection: Connection) -> None:
    connection.execute("update ticklane_private.fleet set in_clickhouse = true")
    views.define(connection)


def check(connection: Connection, client: Client | None, *, is_alone: bool) -> None:
    """Refuse a tick store that the data is not in. Call it under `lock`."""
    identity, has_moved = _state(connection, client)
    if client and not has_moved:
        if not is_alone or scalar(connection, "select exists (select from ticklane_private.ticks)"):
            raise StoreRefusedError(
                "This store's ticks are in PostgreSQL. Leave out --ticks-store, or first move them with "
                "`ticklane store copy --ticks-store URL`."
            )
        client.create(identity)
        _mark_moved(connection)


def check_unmoved(connection: Connection) -> None:
    """Stop a daemon that was cut off while the ticks moved."""
    if scalar(connection, "select in_clickhouse from ticklane_private.fleet for share"):
        raise StoreRefusedError(_MOVED)


def _sums(connection: Connection, client: Client, day: int) -> tuple[list[int], list[int]]:
    """Give each store's count of a day's ticks, the sum of their arrivals, and how many have each value."""
    values = ", ".join(f"count({name})" for name in VALUES)
    query = f"""select count(*), coalesce(sum(arrival), 0), {values} from ticklane_private.ticks
        where time >= %s and time < %s"""
    [here] = connection.execute(query, [day_start(day), day_start(day + 1)])
    values = ", ".join(f"countIf(not isNaN({name}))" for name in VALUES)
    there = client.query(
        f"select count(), toString(sum(toInt128(arrival))), {values} from {client.table} where {DAY_OF} = {day}"
    )
    return list(map(int, here)), [int(column[0].as_py()) for column in there.columns]


def _copy_day(connection: Connection, client: Client, policy: Policy, day: int, advance: Callable[[int], None]) -> None:
    client.command(f"alter table {client.table} drop partition {day}")
    query = """select source || ':' || symbol from ticklane_private.series s where exists (
        select from ticklane_private.ticks where series = s.id and time >= %s and time < %s offset 0) order by id"""
    names = connection.execute(query, [day_start(day), day_start(day + 1)]).fetchall()
    for some in itertools.batched(names, _SERIES_AT_ONCE, strict=False):
        table, pages = SeriesTable(policy, lanes=1, capacity=2_000_000), list[Ticks]()
        heads = [table.intern(Name(series, None)) for (series,) in some]
        minutes.read_parts(connection, table, np.array(heads))
        waiting = 0
        for head in heads:
            slots, after, is_full = [head, *table.points_of(head).values()], Order(), True
            while is_full:
                page = ticks.page(
                    connection, table, Query(slots, day * DAY, (day + 1) * DAY, after=after), _ROWS_AT_ONCE
                )
                pages.append(page)
                waiting, is_full = waiting + len(page), len(page) >= _ROWS_AT_ONCE
                after = Order.of(page[-1]) if is_full else after
                if waiting >= _ROWS_AT_ONCE or (waiting and head == heads[-1] and not is_full):
                    client.insert(to_arrow(table, join(pages), 0), secrets.token_hex(8))
                    advance(waiting)
                    pages, waiting = [], 0


def copy(
    connection: Connection, client: Client, policy: Policy, advance: Callable[[int], None], is_alone: Callable[[], bool]
) -> bool:
    """Copy each day that differs. Once nobody else writes and all agree, switch over, and tell so."""
    # It is held until the connection closes. A second copy would take the first one's switch for ticks that have gone.
    if not scalar(connection, "select pg_try_advisory_lock(hashtext('ticklane store copy'))"):
        raise StoreRefusedError("Another `ticklane store copy` is running. Wait for it, or stop it.")
    identity, has_moved = _state(connection, client)

    def copy_days() -> None:
        for day in (days := stored_days(connection)):
            here, there = _sums(connection, client, day)
            if here == there:
                advance(here[0])
            else:
                _copy_day(connection, client, policy, day, advance)
        for found in client.query(f"select distinct _partition_id from {client.table}")[0].to_pylist():
            if int(found) not in days:
                client.command(f"alter table {client.table} drop partition {int(found)}")

    if not has_moved:
        client.create(identity)
        copy_days()
        with connection.transaction():
            lock(connection)
            if not is_alone():
                return False
            hold(connection, alone=True)
            for day in stored_days(connection):
                if (sums := _sums(connection, client, day))[0] != sums[1]:
                    raise StoreRefusedError(
                        f"On {day_start(day):%Y-%m-%d} PostgreSQL has {sums[0][0]:,} ticks and ClickHouse has "
                        f"{sums[1][0]:,}, or they differ. Nothing was switched over. Run it again."
                    )
            _mark_moved(connection)
            connection.execute("select pg_stat_clear_snapshot()")
            if not is_alone():
                raise StoreRefusedError("A daemon has connected meanwhile. Stop it, and run this again.")
    for day in stored_days(connection):
        drop_day(connection, day)
    return True
