"""Ticks on disk, while the store is behind."""

import contextlib
import logging
import os
import re
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lanes.engine import Engine
from lanes.lane import Lane
from lanes.notes import Gap
from lanes.table import TableFullError
from lanes.tick import LATEST, NEVER, Ticks, blank_ticks, join
from store import spill_file
from store.errors import StoreRefusedError

log = logging.getLogger("ticklane")

# A file is read back as one batch.
FILE_TICKS = 50_000
_NAME = re.compile(r"(\d+)-(\d+)-(\d+)")


@dataclass(slots=True)
class SpillFile:
    path: Path
    share: str
    arrival: int
    recovered: bool = False
    ticks: int = 0
    size_bytes: int = 0
    from_ns: int = LATEST
    to_ns: int = NEVER
    synced: bool = True

    def grow(self, ticks: int, from_ns: int, to_ns: int) -> None:
        self.ticks += ticks
        self.from_ns, self.to_ns = min(self.from_ns, from_ns), max(self.to_ns, to_ns)


class Spill:
    """Every lane's files, oldest first, within one limit. A lane's spiller appends and its writer takes."""

    def __init__(self, folder: Path, engine: Engine, *, limit_bytes: int) -> None:
        # Saves the gaps that have been noted, before the file that they are about is deleted.
        self.before_loss: Callable[[], None] = lambda: None
        self._folder = folder
        self._engine = engine
        self._limit_bytes = limit_bytes
        # Files are kept small beside the limit, since a whole one is shed at a time.
        self._file_bytes_max = limit_bytes // 16
        self._queues: list[deque[SpillFile]] = [deque() for _ in engine.lanes]
        self._growing: list[SpillFile | None] = [None for _ in engine.lanes]
        self._locks = [threading.Lock() for _ in engine.lanes]
        self._files: dict[Path, SpillFile] = {}
        folder.mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.glob("*.spill*")):
            self._recover(path)
        self._recovered_arrival = max((file.arrival for file in self._files.values()), default=NEVER)
        self.recovered_until_ns = max((file.to_ns for file in self._files.values()), default=NEVER)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self._files.copy().values())

    @property
    def oldest_time_ns(self) -> int:
        return min((file.from_ns for file in self._files.copy().values()), default=LATEST)

    @property
    def oldest_arrival(self) -> int:
        return min((file.arrival for file in self._files.copy().values()), default=LATEST)

    @property
    def has_recovered(self) -> bool:
        """Whether ticks of an earlier run are still to be written."""
        return any(file.arrival <= self._recovered_arrival for file in self._files.copy().values())

    def spans(self, lane: int) -> list[tuple[int, int]]:
        """Give the times, ends included, of each file that may hold ticks of a lane."""
        shares = [other.share for other in self._engine.lanes if other.number != lane]
        return [
            (file.from_ns, file.to_ns)
            for file in self._files.copy().values()
            if file.ticks and file.share not in shares
        ]

    def append(self, lane: Lane, ticks: Ticks, *, alone: bool = False) -> None:
        """Add a frame, or raise OSError and leave the file as it was. Ticks older than the last need a file `alone`."""
        parts = spill_file.encode(ticks, self._engine.table)
        with self._locks[lane.number]:
            file = self._growing[lane.number]
            if not file or alone or file.ticks + len(ticks) > FILE_TICKS or file.size_bytes > self._file_bytes_max:
                arrival = int(ticks["arrival"][0])
                name = f"{arrival:019}-{lane.share.replace('/', '-')}{spill_file.SUFFIX}"
                file = SpillFile(self._folder / name, lane.share, arrival)
            self._growing[lane.number] = None
            try:
                with file.path.open("ab") as output:
                    output.writelines(parts)
            except OSError:
                with contextlib.suppress(OSError):
                    os.truncate(file.path, file.size_bytes) if file.size_bytes else file.path.unlink()
                raise
            if not file.size_bytes:
                self._enlist(lane, file)
            file.size_bytes, file.synced = file.size_bytes + sum(map(len, parts)), False
            file.grow(len(ticks), int(ticks["time"].min()), int(ticks["time"].max()))
            lane.spilled_ticks += len(ticks)
            self._growing[lane.number] = None if alone else file

    def take(self, lane: Lane) -> tuple[SpillFile, Ticks] | None:
        """Read the oldest file. It stays on disk until `finish`."""
        with self._locks[lane.number]:
            if not self._queues[lane.number]:
                return None
            file = self._queues[lane.number].popleft()
            if file is self._growing[lane.number]:
                self._growing[lane.number] = None
        try:
            ticks = join([blank_ticks(0), *spill_file.decode(file.path.read_bytes(), self._engine.table)])
        except FileNotFoundError:
            ticks = blank_ticks(0)
        except (OSError, TableFullError) as error:
            log.error("Spill file %s has to wait: %s", file.path.name, error)
            with self._locks[lane.number]:
                self._queues[lane.number].append(file)
            return None
        if lost := file.ticks - len(ticks):
            self._record_damage(file, file.from_ns, file.to_ns, lost)
            lane.tally.settle(lost, "dropped")
            self.before_loss()
        return file, ticks

    def finish(self, lane: Lane, file: SpillFile) -> None:
        file.path.unlink(missing_ok=True)
        _sync(self._folder)
        with self._locks[lane.number]:
            del self._files[file.path]
            lane.spilled_ticks -= file.ticks

    def shed_past_limit(self, now_ns: int) -> None:
        """Give up the oldest files of any lane until the rest fit."""
        while self.size_bytes > self._limit_bytes:
            heads = [(file.arrival, number) for number, queue in enumerate(self._queues) for file in list(queue)[:1]]
            lane = self._engine.lanes[min(heads, default=(0, 0))[1]]
            if not (taken := self.take(lane)):
                return
            if len(taken[1]):
                self._engine.shed(lane, taken[1], "spill_full", now_ns)
                self.before_loss()
            self.finish(lane, taken[0])

    def sync(self) -> None:
        """Make what has been appended survive a power cut."""
        unsynced = [file for file in self._files.copy().values() if not file.synced]
        for file in unsynced:
            file.synced = True
            with contextlib.suppress(FileNotFoundError):
                _sync(file.path)
        if unsynced:
            _sync(self._folder)

    def _enlist(self, lane: Lane, file: SpillFile) -> None:
        self._queues[lane.number].append(file)
        self._files[file.path] = file

    def _recover(self, path: Path) -> None:
        if not (name := _NAME.fullmatch(path.stem)):
            return
        if path.suffix != spill_file.SUFFIX:
            raise StoreRefusedError(f"{path} was written by a newer ticklane. Upgrade, or move the file away.")
        file = SpillFile(path, f"{name[2]}/{name[3]}", int(name[1]), recovered=True, size_bytes=path.stat().st_size)
        frames = spill_file.survey(path)
        for frame in filter(None, frames):
            file.grow(frame.count, frame.from_ns, frame.to_ns)
        if None in frames:
            from_ns = min(file.from_ns, file.arrival - self._engine.table.policy.max_age_ns)
            self._record_damage(file, from_ns, max(file.to_ns, path.stat().st_mtime_ns), None)
        lane = self._engine.lanes[int(name[2]) % len(self._engine.lanes)]
        self._enlist(lane, file)
        lane.spilled_ticks += file.ticks
        lane.tally.receive(file.ticks)

    def _record_damage(self, file: SpillFile, from_ns: int, to_ns: int, count: int | None) -> None:
        log.error("Spill file %s is damaged. Its whole frames are kept, and the rest is a gap", file.path.name)
        gap = Gap(from_ns, to_ns + 1, "spill_damaged", count=count, id=file.arrival + (count is None))
        self._engine.notes.add_gap(gap, exact=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
