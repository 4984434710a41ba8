"""The store as readers see it, on connections of their own."""

import threading
from collections.abc import Callable

import psycopg

from lanes.access import READER
from lanes.bars import Bars
from lanes.candle import Candles
from lanes.grid import Grid
from lanes.kernel import Int64s, Records
from lanes.loading import Entry, RejectGroup
from lanes.names import NAME
from lanes.notes import Fill, Gap
from lanes.reading import ArchiveError, Listed, Query
from lanes.table import SeriesTable
from lanes.tick import Ticks
from lanes.units import DAY
from store import levels, loads, minutes, notes, rejects, ticks, views
from store.database import Database, Session
from store.errors import StoreAwayError, StoreRefusedError
from store.schema import Connection, scalar

_LISTED = f"first_ns, last_ns, description, tick_size, {views.STATUS}, {views.RATE}, metadata"
_PARTY = "%(party)s::text"


def _seen() -> str:
    return views.seen_by(_PARTY) if READER.get() else "ticklane_private.series"


class StoreArchive:
    """Each thread that reads gets one connection, so the pool is as large as the readers' pool of threads."""

    def __init__(self, database: Database, table: SeriesTable, *, time_limit_s: int) -> None:
        self._database = database
        self._table = table
        self._time_limit_s = time_limit_s
        self._local = threading.local()

    def find(self, pattern: str, most: int, *, exact: bool = False) -> list[Listed]:
        source, _, symbol = pattern.partition(":")
        where = "source || ':' || symbol like %(match)s"
        if exact:
            where = "(source, symbol) = (%(source)s, %(symbol)s)"
        elif NAME.fullmatch(source) and symbol:
            # The index can serve this spelling.
            where, pattern = "source = %(source)s and symbol like %(match)s", symbol
        query = f"""select source || ':' || symbol collate "C", {_LISTED}
            from {_seen()} s where {where} order by 1 limit %(most)s"""
        parameters = {"source": source, "symbol": symbol, "match": views.like(pattern), "most": most}
        parameters["party"] = READER.get()
        return self._ask(lambda connection: [Listed(*row) for row in connection.execute(query, parameters)])

    def names(self, series: str, most: int) -> list[str]:
        symbol = series.partition(":")[2] or series
        around = (
            f"(select source || ':' || symbol from {_seen()} s where symbol {side} order by {way} limit %(most)s)"
            for case in ("same", "upper", "lower")
            for side, way in ((f">= %({case})s", "symbol"), (f"< %({case})s", "symbol desc"))
        )
        query = " union ".join(around)
        parameters = {"same": symbol, "upper": symbol.upper(), "lower": symbol.lower()}
        wanted = {**parameters, "most": most // 2, "party": READER.get()}
        return self._ask(lambda connection: [name for (name,) in connection.execute(query, wanted)])

    def search(self, pattern: str, text: str, most: int) -> list[Listed]:
        query = f"""select name, {_LISTED}
            from {_seen()} s cross join lateral (
                select source || ':' || symbol as name, strpos(lower(symbol), lower(%(text)s)) as at) as found
            where name like %(match)s and strpos(lower(concat(name, ' ', description)), lower(%(text)s)) > 0
            order by at <> 1, at = 0, length(symbol) > length(%(text)s), description is null, name collate "C"
            limit %(most)s"""
        parameters = {"match": views.like(pattern), "text": text, "most": most, "party": READER.get()}
        return self._ask(lambda connection: [Listed(*row) for row in connection.execute(query, parameters)])

    def newest_gaps(self, from_ns: int, to_ns: int, most: int) -> list[Gap]:
        query = f"""select from_ns, to_ns, reason, source, symbol, count from ticklane.gaps
            where to_ns > %(from)s and from_ns < %(to)s and {views.concerns(_PARTY)}
            order by to_ns desc limit %(most)s"""
        parameters = {"from": from_ns, "to": to_ns, "most": most, "party": READER.get()}
        return self._ask(lambda connection: [Gap(*row) for row in connection.execute(query, parameters)])

    def files(self, source: str | None, most: int) -> list[Entry]:
        return self._ask(lambda connection: loads.entries(connection, source, most))

    def rejects(self, source: str | None, reason: str | None) -> list[RejectGroup]:
        return self._ask(lambda connection: rejects.groups(connection, source, reason))

    def parts(self, heads: Int64s) -> dict[int, int]:
        return self._ask(lambda connection: minutes.read_parts(connection, self._table, heads))

    def first_minute(self, identity: int) -> int | None:
        query = f"""select min(least(
                (select min(start_ns) from ticklane_private.minutes m where (m.series, m.point) = (p.series, p.point)),
                (select min(first.ns) from generate_series(0, 3) as k cross join lateral (
                    select min(start_ns) - {DAY} * (k / 2) as ns from ticklane_private.bars b
                    where (b.series, b.point, kind, daily) = (p.series, p.point, k %% 2, k > 1)) as first)))
            from ticklane_private.points p where series = %s"""
        first_ns: int | None = self._ask(lambda connection: scalar(connection, query, [identity]))
        return first_ns

    def page(self, query: Query, most: int) -> Ticks:
        return self._ask(lambda connection: ticks.page(connection, self._table, query, most))

    def newest(self, slots: Int64s, parts: Int64s, from_ns: int, at_ns: int) -> Ticks:
        return self._ask(lambda connection: ticks.newest(connection, self._table, slots, parts, from_ns, at_ns))

    def last_candles(self, slots: Int64s, before_ns: int) -> Candles:
        return self._ask(lambda connection: minutes.last(connection, self._table, slots, before_ns))

    def state_before(self, slot: int, parts: int, time_ns: int) -> Records:
        return self._ask(lambda connection: minutes.state_before(connection, self._table, slot, parts, time_ns))

    def minutes(self, slots: Int64s, starts: Int64s) -> Candles:
        return self._ask(lambda connection: minutes.at(connection, self._table, slots, starts))

    def bars(self, slot: int, kind: int, grid: Grid, from_ns: int, to_ns: int, *, has_imported: bool) -> Bars:
        return self._ask(
            lambda connection: levels.read(
                connection, self._table, slot, kind, grid, from_ns, to_ns, has_imported=has_imported
            )
        )

    def gaps(self, series: str, from_ns: int, to_ns: int) -> list[Gap]:
        return self._ask(lambda connection: notes.gaps_of(connection, series, from_ns, to_ns))

    def fills(self, identity: int) -> list[Fill]:
        return self._ask(lambda connection: loads.fills_of(connection, identity))

    def expired(self, series: str) -> Gap | None:
        source, _, symbol = series.partition(":")
        query = """select first_ns, expired_ns from ticklane_private.series
            where (source, symbol) = (%s, %s) and first_ns < expired_ns"""
        span = self._ask(lambda connection: connection.execute(query, [source, symbol]).fetchone())
        return Gap(span[0], span[1], "expired", source, symbol) if span else None

    def _ask[T](self, work: Callable[[Connection], T]) -> T:
        if not hasattr(self._local, "session"):
            self._local.session = Session(self._database, "read", time_limit_s=self._time_limit_s)
        session: Session = self._local.session
        # A connection that has been idle may belong to a server that has gone since.
        for is_last_try in (session.problem is not None, True):
            try:
                with session.use() as connection:
                    return work(connection)
            except (StoreAwayError, StoreRefusedError) as error:
                if isinstance(error.__cause__, psycopg.errors.QueryCanceled):
                    raise ArchiveError(f"it took longer than {self._time_limit_s} s", timed_out=True) from error
                if is_last_try:
                    raise ArchiveError(str(error)) from error
        raise AssertionError
