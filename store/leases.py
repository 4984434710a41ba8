"""Who reads each Kafka partition. Batches are only stored under the newest lease, so an earlier reader adds nothing."""

import secrets
import threading

from lanes.lane import Lease
from store.database import Database, Session
from store.errors import StoreAwayError
from store.schema import Connection


def holds(connection: Connection, lease: Lease) -> bool:
    """Check a lease, and keep it from being taken until the transaction ends."""
    query = "select from ticklane_private.leases where name = %s and token = %s for share"
    return bool(connection.execute(query, lease[:2]).rowcount)


class StoreLeases:
    """Used by one thread."""

    def __init__(self, database: Database) -> None:
        self._session = Session(database, "lease")

    def take(self, name: str, *, anew: bool) -> tuple[Lease, str, dict[str, int], int] | None:
        lease = Lease(name, secrets.randbits(63), threading.Event())
        try:
            with self._session.use() as connection:
                # A holder that is paused in mid-transaction would keep the lease for ever.
                connection.execute(
                    """select pg_terminate_backend(pid) from pg_locks l join pg_stat_activity using (pid)
                    where relation = 'ticklane_private.leases'::regclass and datname = current_database()
                        and state = 'idle in transaction' and state_change < now() - interval '5 s'
                        and usename = session_user"""
                )
                [(generation,)] = connection.execute(
                    """insert into ticklane_private.leases as l values (%s, %s, 0) on conflict (name)
                    do update set token = excluded.token, generation = l.generation + %s returning generation""",
                    [*lease[:2], int(anew)],
                )
                rows = connection.execute(
                    """select input, max(position), max(coalesce(to_ns, ticklane_private.to_ns(committed, null)))
                    from ticklane_private.batches where starts_with(input, %s) group by input""",
                    [f"{name} {generation} "],
                ).fetchall()
        except StoreAwayError:
            return None
        return lease, f"{name} {generation}", {row[0]: row[1] for row in rows}, min((row[2] for row in rows), default=0)
