"""Ticks on their way from the instance that took them to the one that writes their series."""

import numpy as np

from lanes.kernel import Bools
from lanes.lane import Batch
from lanes.table import SeriesTable
from lanes.tick import Ticks, join
from store import spill_file
from store.fleet import CHANNEL, Written
from store.schema import Connection
from store.sink import BATCH_DAYS_MAX, BATCH_ROWS_MAX, LETTERS, days_of

_AT_ONCE = 200


def send(connection: Connection, table: SeriesTable, written: Written, name: str, ticks: Ticks) -> None:
    owners, identities = written.owners.of(ticks["slot"]), table.slots["id"][ticks["slot"]]
    for number in np.unique(owners).tolist():
        owner = written.owners.names[number]
        lanes = np.where(
            owners == number, identities % (table.lanes if owner == name else written.plan.members[owner]), -1
        )
        for lane in np.unique(lanes[lanes >= 0]).tolist():
            frame = b"".join(spill_file.encode(own := ticks.compress(lanes == lane), table))
            query = "insert into ticklane_private.letters values (default, %s, %s, %s, %b)"
            connection.execute(query, [owner, lane, len(own), frame])
    connection.execute(f"notify {CHANNEL}")


def waiting_lanes(connection: Connection, name: str, lanes: int) -> list[int]:
    query = "select distinct lane %% %s from ticklane_private.letters where owner = %s"
    return [lane for (lane,) in connection.execute(query, [lanes, name])]


def read(connection: Connection, table: SeriesTable, name: str, lane: int) -> Batch | None:
    """Give a lane's oldest letters, as many as one transaction holds."""
    rows = connection.execute(
        """select id, frame from (select *, sum(ticks) over (order by id) as total from ticklane_private.letters
            where owner = %s and lane %% %s = %s order by id limit %s) as oldest where total <= %s order by id""",
        [name, table.lanes, lane, _AT_ONCE, BATCH_ROWS_MAX],
        binary=True,
    )
    parts, days = dict[int, Ticks](), set[int]()
    for identity, frame in rows:
        [ticks] = spill_file.decode(frame, table)
        if len(days := days | set(days_of(ticks).tolist())) > BATCH_DAYS_MAX:
            break
        parts[identity] = ticks
    if not parts:
        return None
    ticks = join(list(parts.values()))
    return Batch(ticks=ticks, input=LETTERS, positions=np.zeros(len(ticks), np.int64), end=0, letters=list(parts))


def take(connection: Connection, name: str, batch: Batch) -> bool:
    """Delete a batch's letters, and tell whether they were all still ours."""
    query = "delete from ticklane_private.letters where id = any(%s) and owner = %s"
    return connection.execute(query, [list(batch.letters), name]).rowcount == len(batch.letters)


def foreign(table: SeriesTable, written: Written, name: str, lane: int, batch: Batch) -> Bools:
    """Flag the ticks that have to be sent on. A letter may have been addressed by an older count of lanes."""
    slots = batch.ticks["slot"]
    found: Bools = ~written.owners.are(name, slots)
    return found | (table.slots["lane"][slots] != lane) if batch.letters else found
