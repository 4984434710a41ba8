"""Ticks in ClickHouse. Each method stands for the function of its name that `or_clickhouse` marks."""

import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from lanes.candle import ONE_SIDED
from lanes.kernel import Int64s
from lanes.loading import Probe, Span
from lanes.names import series_id
from lanes.newest import ASK_SIDE, BID_SIDE, TOTAL, TRADE
from lanes.reading import Order, Query
from lanes.table import NO_SLOT, SeriesTable
from lanes.tick import LATEST, NEVER, Ticks, blank_ticks, in_order, join
from lanes.units import DAY, MS
from store.clickhouse_table import DAY_OF, RECORD, TIME_NS, Client, from_arrow
from store.errors import StoreAwayError
from store.schema import Connection
from store.ticks import Removal, Removed

if TYPE_CHECKING:
    from store.database import Session

_HAS = {
    TRADE: "not isNaN(price)",
    BID_SIDE: "(not isNaN(bid) or bid_size = 0)",
    ASK_SIDE: "(not isNaN(ask) or ask_size = 0)",
    TOTAL: "not isNaN(total_volume)",
}
_KINDS = {None: "true", "trades": _HAS[TRADE], "quotes": f"({_HAS[BID_SIDE]} or {_HAS[ASK_SIDE]})"}
_STRIPPED = {
    "trades": (_KINDS["quotes"], "price = nan, size = nan, side = 0, total_volume = nan"),
    "quotes": (_KINDS["trades"], "bid = nan, ask = nan, bid_size = nan, ask_size = nan"),
}
_PROBES_AT_ONCE, _SUSPECTS_AT_ONCE = 200, 10_000


def _integer(value: int) -> str:
    return f"toInt64('{int(value)}')"


def _within(first_ns: int, last_ns: int) -> str:
    """Both ends are included."""
    first, last = (f"fromUnixTimestamp64Nano({_integer(edge)}, 'UTC')" for edge in (first_ns, last_ns))
    return f"time between {first} and {last}"


def _among(identities: Any) -> str:
    return f"series in {np.unique(identities).tolist()}"


class ClickHouse:
    """Owned by one session. `unconfirmed` is a batch of its own that reads have to leave out."""

    def __init__(self, client: Client, new_session: Callable[[], Session]) -> None:
        self.client, self.unconfirmed = client, 0
        self._new_session = new_session
        self._ahead: Session | None = None

    def note_ahead(self, statement: str, parameters: list[Any]) -> None:
        """Commit a row of the ledger on a second connection, while the transaction that will confirm it is open."""
        self._ahead = self._ahead or self._new_session()
        for is_last_try in (False, True):
            try:
                with self._ahead.use() as connection:
                    connection.execute(statement, parameters)
                    return
            except StoreAwayError as error:
                if is_last_try:
                    raise error.__cause__ or error from None

    def page(self, _: Connection, table: SeriesTable, query: Query, most: int) -> Ticks:
        after = max(query.after, Order(query.from_ns, NEVER, NEVER))
        condition = f"""{_within(after.time, query.to_ns - 1)} and {_KINDS[query.kind]}
            and ({TIME_NS}, seq, arrival) > ({", ".join(map(_integer, after))}) and point in %(points)s"""
        points = tuple(table.names[slot].point or "" for slot in query.slots)
        ending = f"order by series, time limit {most} with ties"
        return in_order(self._fetch(table, query.slots, condition, ending, {"points": points}))

    def between(self, _: Connection, table: SeriesTable, slots: Int64s, from_ns: int, to_ns: int) -> Ticks:
        return self._fetch(table, slots, _within(from_ns - from_ns % 1_000, to_ns - to_ns % 1_000 + 999))

    def newest(
        self, _: Connection, table: SeriesTable, slots: Int64s, parts: Int64s, from_ns: int, at_ns: int
    ) -> Ticks:
        found = [blank_ticks(0)]
        # The last hour has most, and spares a scan of all that went before.
        near_ns = min(at_ns, time.time_ns())
        edges = [at_ns + 1, *(max(near_ns - back_ns, from_ns) for back_ns in (DAY // 24, 4 * DAY)), from_ns]
        for part, has in _HAS.items():
            wanted = slots[(parts & ~ONE_SIDED) >> part & 1 == 1]
            for end_ns, first_ns in itertools.pairwise(edges):
                if len(wanted) and first_ns < end_ns:
                    found.append(self._last(table, wanted, f"{has} and {_within(first_ns, end_ns - 1)}"))
                    wanted = np.setdiff1d(wanted, found[-1]["slot"])
        return in_order(join(found))

    def _last(self, table: SeriesTable, slots: Int64s, condition: str) -> Ticks:
        """Give the ticks of each slot's last instant. Only for one slot can ClickHouse stop once it has them."""
        if len(slots) == 1:
            ending, point = "order by series desc, time desc limit 1 with ties", table.names[slots[0]].point or ""
            return self._fetch(table, slots, f"{condition} and point = %(point)s", ending, {"point": point})
        lasts = f"""select series, point, max(time) from {self.client.table}
            where {_among(table.slots["id"][slots])} and {condition} {self._confirmed} group by series, point"""
        return self._fetch(table, slots, f"{condition} and (series, point, time) in ({lasts})")

    def fetch_near(self, _: Connection, table: SeriesTable, suspects: Ticks) -> Ticks:
        suspects, found = suspects.take(np.argsort(suspects["time"])), []
        for some in np.array_split(suspects, -(-len(suspects) // _SUSPECTS_AT_ONCE)):
            first_ms, last_ms = (some["time"][[0, -1]] // MS).tolist()
            pairs = list(zip(table.slots["id"][some["slot"]].tolist(), some["seq"].tolist(), strict=True))
            condition = f"""{_within(first_ms * MS, last_ms * MS + MS - 1)}
                and {DAY_OF} in {np.unique(some["time"] // DAY).tolist()} and (series, seq) in {pairs}"""
            found.append(self._fetch(table, np.unique(some["slot"]), condition))
        return join(found)

    def probe(
        self, connection: Connection, probes: dict[int, Probe], kind: str, own: list[int], *, backwards: bool
    ) -> Ticks:
        query = "select arrival, arrival + rows - 1 from ticklane_private.loads where id = any(%s::int4[])"
        others = "".join(f" and arrival not between {a} and {b}" for a, b in connection.execute(query, [own]))
        spans = [probe.span for probe in probes.values()]
        whole = _within(min(span.first_ns for span in spans), max(span.last_ns for span in spans))
        among = _among([series_id(span.name.series) for span in spans])
        query = f"select distinct series from {self.client.table} where {among} and {whole} and {_KINDS[kind]}{others}"
        stored, found = set(self.client.query(query)["series"].to_pylist()), [blank_ticks(0)]
        useful = [(at, probe) for at, probe in probes.items() if series_id(probe.span.name.series) in stored]
        for first in range(0, len(useful), _PROBES_AT_ONCE):
            some = useful[first : first + _PROBES_AT_ONCE]
            selects = (
                f"""(select {at} as slot, {RECORD} from {self.client.table}
                where series = {series_id(probe.span.name.series)} and point = %(p{at})s and {_KINDS[kind]}{others}
                    and {_within(probe.span.first_ns, probe.span.last_ns)}
                    and (seq = {_integer(NEVER)}
                        or seq not between {_integer(probe.seq_min)} and {_integer(probe.seq_max)})
                order by time {"desc" * backwards} limit {abs(probe.most)} with ties)"""
                for at, probe in some
            )
            points = {f"p{at}": probe.span.name.point or "" for at, probe in some}
            rows = self.client.query(" union all ".join(selects), points)
            found.append(from_arrow(rows, rows["slot"].to_numpy()))
        return join(found)

    def has_arrivals(self, _: Connection, spans: list[Span], arrivals: tuple[int, int]) -> list[bool]:
        query = f"""select count() as found from {self.client.table} where series = {{}} and {{}}
            and arrival between {arrivals[0]} and {arrivals[1]}"""
        asked = (query.format(series_id(span.name.series), _within(span.first_ns, span.last_ns)) for span in spans)
        return [bool(self.client.query(text)["found"][0].as_py()) for text in asked]

    def remove(self, connection: Connection, table: SeriesTable, removal: Removal) -> Removed:
        """What it finds is noted first, so that the next try mends the candles if this one is cut short."""
        points = {table.names[slot].point or "": slot for slot in removal.slots.tolist()}
        identity, names = int(table.slots["id"][removal.slots[0]]), {"points": tuple(points)}
        chosen = f"""series = {identity} and point in %(points)s and {_KINDS[removal.kind]}
            and arrival between {removal.arrivals[0]} and {removal.arrivals[1]}
            and arrival not between {removal.spared[0]} and {removal.spared[1]}
            and {_within(max(removal.from_ns, NEVER + 1), min(removal.to_ns - 1, LATEST))}"""
        query = f"""select toString(point), min({TIME_NS}), max({TIME_NS}), count(), {DAY_OF} as day
            from {self.client.table} where {chosen} group by 1, day"""
        *found, counts, days = (column.to_pylist() for column in self.client.query(query, names).columns)
        if counts:
            statement = (
                "insert into ticklane_private.removals select %s, * from unnest(%s::text[], %s::int8[], %s::int8[])"
            )
            self.note_ahead(statement, [identity, *found])
        has_other, cleared = _STRIPPED.get(removal.kind or "", ("false", ""))
        for day in set(days):
            self.client.delete(day, f"{chosen} and not {has_other}", names)
            if cleared:
                change = f"update {cleared} in partition {day} where {chosen}"
                self.client.command(f"alter table {self.client.table} {change}", names)
        statement = "delete from ticklane_private.removals where series = %s and point = any(%s) returning *"
        rows = connection.execute(statement, [identity, list(points)]).fetchall()
        span = min((row[2] for row in rows), default=0), max((row[3] for row in rows), default=0)
        return Removed(sum(counts), np.unique([points[row[1]] for row in rows]).astype(np.int64), span)

    def stored_days(self, _: Connection) -> list[int]:
        query = f"select distinct _partition_id as day from {self.client.table}"
        return sorted(map(int, self.client.query(query)["day"].to_pylist()))

    def drop_day(self, _: Connection, day: int) -> None:
        self.client.command(f"alter table {self.client.table} drop partition {day}")

    def drop_series(self, _: Connection, identities: list[int], day: int) -> None:
        chosen = _among(identities)
        if len(self.client.query(f"select 1 from {self.client.table} where {DAY_OF} = {day} and {chosen} limit 1")):
            self.client.delete(day, chosen)

    @property
    def _confirmed(self) -> str:
        return f"and batch != {self.unconfirmed}" if self.unconfirmed else ""

    def _fetch(
        self, table: SeriesTable, slots: Any, condition: str, ending: str = "", parameters: dict[str, Any] | None = None
    ) -> Ticks:
        if not len(slots):
            return blank_ticks(0)
        identities = table.slots["id"][slots].tolist()
        known = {
            (identity, table.names[slot].point or ""): slot for identity, slot in zip(identities, slots, strict=True)
        }
        found = self.client.query(
            f"""select series, toString(point) as name, {RECORD} from {self.client.table}
            where {_among(identities)} and {condition} {self._confirmed} {ending}""",
            parameters,
        )
        if not len(found):
            return blank_ticks(0)
        series, points = (pc.dictionary_encode(found[name].combine_chunks()) for name in ("series", "name"))
        ones, names = series.dictionary.to_pylist(), points.dictionary.to_pylist()
        pairs = series.indices.to_numpy().astype(np.int64) * len(names) + points.indices.to_numpy()
        pairs, which = np.unique(pairs, return_inverse=True)
        own = [known.get((ones[pair // len(names)], names[pair % len(names)]), NO_SLOT) for pair in pairs.tolist()]
        ticks = from_arrow(found, np.array(own)[which])
        return ticks.compress(ticks["slot"] != NO_SLOT)
