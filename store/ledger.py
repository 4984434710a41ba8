"""The batch ledger.

A writer numbers its transactions, and the number is the key. Taking the next number therefore waits for a transaction
that is in doubt, tells whether it committed, and shuts out any older writer of the same name.
"""

from dataclasses import dataclass
from typing import NamedTuple

from psycopg import sql

from lanes.minutes import NEAR_NS
from lanes.tick import NEVER
from lanes.units import MINUTE
from store.errors import FencedError
from store.schema import Connection, scalar

# Inputs of the rows that hold no batch: an epoch's first, and one that settles a doubt.
START, SETTLE = "start", "settle"


class Identity(NamedTuple):
    """One run of a daemon. Its epoch is the time at which it started."""

    instance: str
    epoch: int

    def application(self, role: str = "") -> str:
        return f"ticklane {self.instance} {self.epoch:x} {role}"


class Heartbeat(NamedTuple):
    epoch: int
    safe_ns: int
    stopped: bool


@dataclass(frozen=True, slots=True)
class Start:
    """What a daemon learns as it takes over from its last run."""

    numbers: list[int]
    newest_ns: int
    # Only the series in `ahead` have ticks after `settled_ns`.
    settled_ns: int
    ahead: frozenset[int]
    previous: Heartbeat | None


def _end_sessions(connection: Connection, prefix: str, but: str) -> None:
    """End sessions whose client has gone, since one may hold a transaction open until TCP gives up."""
    connection.execute(
        """select pg_terminate_backend(pid) from pg_stat_activity
        where usename = session_user and datname = current_database() and pid <> pg_backend_pid()
            and starts_with(application_name, %s) and not starts_with(application_name, %s)""",
        [prefix, but],
    )


def end_blockers(connection: Connection, who: Identity) -> None:
    """End the sessions of other daemons that hold ours up while their own process does nothing, as when paused."""
    connection.execute(
        """select pg_terminate_backend(b.pid) from pg_stat_activity w
        cross join lateral unnest(pg_blocking_pids(w.pid)) as p (pid) join pg_stat_activity b on b.pid = p.pid
        where w.wait_event_type = 'Lock' and starts_with(w.application_name, %(own)s)
            and b.usename = session_user and b.wait_event_type = 'Client' and b.state_change < now() - interval '2 s'
            and starts_with(b.application_name, 'ticklane ') and not starts_with(b.application_name, %(own)s)""",
        {"own": who.application()},
    )


def end_transactions(connection: Connection, instance: str) -> None:
    """End what an instance that has been given up for dead has left open."""
    connection.execute(
        """select pg_terminate_backend(pid) from pg_stat_activity where usename = session_user
        and datname = current_database() and starts_with(application_name, %s)
        and xact_start < now() - interval '2 s'""",
        [f"ticklane {instance} "],
    )


def others(connection: Connection, who: Identity, *, started: bool = False) -> list[str]:
    """List the applications of every other run that is connected to the store, or of those that have `started`."""
    query = """select application_name from pg_stat_activity where datname = current_database()
        and usename not in (select name from ticklane_private.logins)
        and starts_with(application_name, 'ticklane ') and not starts_with(application_name, %s)
        and (not %s or exists (select from ticklane_private.batches where input = 'start'
            and starts_with(application_name, concat_ws(' ', 'ticklane', instance, to_hex(epoch)))))"""
    return [name for (name,) in connection.execute(query, [who.application(), started])]


def _last_number(connection: Connection, instance: str, lane: int) -> int:
    query = "select coalesce(max(number), 0) from ticklane_private.batches where instance = %s and lane = %s"
    return int(scalar(connection, query, [instance, lane]))


def _claim(connection: Connection, who: Identity, lane: int, number: int, kind: str) -> bool:
    query = "insert into ticklane_private.batches values (%s, %s, %s, %s, %s) on conflict do nothing"
    return connection.execute(query, [who.instance, lane, number, who.epoch, kind]).rowcount == 1


def end_earlier_runs(connection: Connection, who: Identity) -> None:
    _end_sessions(connection, f"ticklane {who.instance} ", but=who.application())


def start(connection: Connection, who: Identity, lanes: int) -> Start:
    """Shut out every earlier writer of this instance, then read where they stopped."""
    used = scalar(connection, "select max(lane) from ticklane_private.batches where instance = %s", [who.instance])
    numbers = []
    for lane in range(max(lanes, (used or 0) + 1)):
        while not _claim(connection, who, lane, number := _last_number(connection, who.instance, lane) + 1, START):
            pass
        numbers.append(number)
    newest_ns = int(scalar(connection, "select coalesce(max(to_ns), %s) from ticklane_private.batches", [NEVER]))
    # Candles that are this far ahead never wait in memory, so the table has them all.
    settled_ns = min(newest_ns, who.epoch // MINUTE * MINUTE + 2 * NEAR_NS - 1)
    query = """select series from ticklane_private.points p where %s and exists (select from ticklane_private.minutes m
        where (m.series, m.point) = (p.series, p.point) and start_ns > %s offset 0)"""
    ahead = connection.execute(query, [settled_ns < newest_ns, settled_ns]).fetchall()
    query = "select epoch, safe_ns, stopped from ticklane_private.instances where name = %s"
    previous = connection.execute(query, [who.instance]).fetchone()
    return Start(
        numbers,
        newest_ns,
        settled_ns,
        frozenset(identity for (identity,) in ahead),
        Heartbeat(*previous) if previous else None,
    )


def check_fence(connection: Connection, who: Identity, started: Start) -> None:
    query = """select exists (select from ticklane_private.batches
        where instance = %s and input = 'start' and lane = 0 and number > %s and epoch <> %s)"""
    if scalar(connection, query, [who.instance, started.numbers[0], who.epoch]):
        raise FencedError(who.instance)


class Settled(NamedTuple):
    """The number to go on from, whether the one in doubt was a committed batch, and the last that the store kept."""

    number: int
    committed: bool
    survived: int


def settle(connection: Connection, who: Identity, lane: int, number: int) -> Settled:
    """Decide, once and for all, what became of the transaction after `number`."""
    _end_sessions(connection, who.application(f"w{lane}."), but="-")
    survived = min(_last_number(connection, who.instance, lane), number)
    if _claim(connection, who, lane, number + 1, SETTLE):
        return Settled(number + 1, False, survived)
    query = "select epoch, input from ticklane_private.batches where (instance, lane, number) = (%s, %s, %s)"
    epoch, kind = connection.execute(query, [who.instance, lane, number + 1]).fetchall()[0]
    if epoch != who.epoch:
        raise FencedError(who.instance)
    return Settled(number + 1, kind != SETTLE, survived)


_BEGIN = sql.SQL(
    """begin; lock ticklane_private.turns in {} mode;
    insert into ticklane_private.batches values ({}, {}, {}, {}, {}, {}, {}, {}, {});
    select version from ticklane_private.fleet"""
)


def begin_batch(
    connection: Connection, who: Identity, lane: int, number: int, source: str, position: int, ticks: int,
    span: tuple[int, int] | None, *, alone: bool,
) -> int:  # fmt: skip
    """Open a batch's transaction with its ledger row, in one round trip. Give the version of the fleet's plan."""
    values = (who.instance, lane, number, who.epoch, source, position, ticks, *(span or (None, None)))
    cursor = connection.execute(_BEGIN.format(sql.SQL("exclusive" if alone else "row share"), *values))
    return int(cursor.set_result(-1).fetchall()[0][0])


_COMMIT = sql.SQL(
    """update ticklane_private.batches set unsaved_from_ns = {}, unsaved_to_ns = {}
    where (instance, lane, number) = ({}, {}, {}); commit"""
)


def commit_batch(
    connection: Connection, who: Identity, lane: int, number: int, unsaved: tuple[int, int] | None
) -> None:
    connection.execute(_COMMIT.format(*unsaved, who.instance, lane, number) if unsaved else "commit")


def positions_between(connection: Connection, instance: str | None, source: str, first: int, last: int) -> list[int]:
    """With no `instance`, it also finds what a daemon has stored under an earlier name."""
    query = """select position from ticklane_private.batches
        where coalesce(instance = %s, true) and input = %s and position between %s and %s"""
    return [position for (position,) in connection.execute(query, [instance, source, first, last])]


def prune(connection: Connection, instance: str, oldest_spilled: int) -> None:
    """Delete the rows that can no longer settle, fence or resume anything."""
    connection.execute(
        """delete from ticklane_private.batches
        where instance = %(instance)s and committed < now() - interval '1 minute' and input <> 'start'
            and not (starts_with(input, 'ring') and position >= %(spilled)s)
            and (lane, number) not in (
                select lane, max(number) from ticklane_private.batches
                where instance = %(instance)s group by lane, input
                union all (select lane, number from ticklane_private.batches
                    where instance = %(instance)s and to_ns is not null order by to_ns desc limit 1))""",
        {"instance": instance, "spilled": oldest_spilled},
    )
