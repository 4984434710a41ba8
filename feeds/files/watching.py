"""Follows a folder tree, and says which files are due."""

import contextlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from feeds.files import identity
from feeds.files.loader import Result
from feeds.files.opening import File, members, refusing, walk
from lanes.choices import RefusedError
from lanes.loading import Entry, FileState, Intake
from lanes.names import any_of
from lanes.units import MINUTE, SECOND

log = logging.getLogger("ticklane")

_RETRY_NS, _RETRY_MAX_NS = 2 * SECOND, 10 * MINUTE
# A file that keeps growing is read again each time, so it may take a tenth of the time at most.
_REST_FACTOR = 10


@dataclass(slots=True)
class _Watched:
    """`since_ns` is when the file was first seen as it is, or finished. An error is tried again at `due_ns`."""

    size: int
    modified_ns: int
    state: FileState
    since_ns: int
    due_ns: int | None = None
    failures: int = 0
    may_go: bool = False


class Watcher:
    """Used by one thread. `news` holds the changes of state that the store has yet to hear of."""

    def __init__(
        self, folder: Path, source: str, *, patterns: Iterable[str], quiet_ns: int, delete_after_ns: int | None
    ) -> None:
        self.news: dict[Path, Entry] = {}
        self._folder, self._source, self._pattern = folder, source, any_of(patterns)
        self._quiet_ns, self._delete_after_ns = quiet_ns, delete_after_ns
        self._files: dict[Path, _Watched] = {}
        self._warned: set[str] = set()

    def recall(self, entries: list[Entry]) -> None:
        """Take in what earlier runs have finished, which then need not be read again."""
        for entry in entries:
            if entry.state == "finished" and (path := Path(entry.path)).is_relative_to(self._folder):
                self._files[path] = _Watched(entry.size, entry.modified_ns, "finished", entry.updated_ns)
                self._files[path].may_go = not entry.rejected and bool(entry.rows)

    def look(self, now_ns: int) -> list[Path]:
        """Give the files that are due to be loaded."""
        earlier, self._files, due = self._files, {}, []
        try:
            paths = [path for path in walk(self._folder, self._warn) if self._pattern.fullmatch(path.name)]
        except OSError as error:
            self._warn(error)
            self._files = earlier
            return []
        for path in paths:
            with contextlib.suppress(OSError):
                stat, watched = path.stat(), earlier.get(path)
                if not watched or (watched.size, watched.modified_ns) != (stat.st_size, stat.st_mtime_ns):
                    rest_ns = (watched.due_ns or 0) if watched and watched.state != "error" else 0
                    state: FileState = "growing" if watched else "discovered"
                    watched = _Watched(
                        stat.st_size, stat.st_mtime_ns, state, now_ns, max(now_ns + self._quiet_ns, rest_ns)
                    )
                    self._announce(path, watched)
                self._files[path] = watched
                if watched.state != "finished" and watched.due_ns is not None and watched.due_ns <= now_ns:
                    watched.state = "ready"
                    self._announce(path, watched)
                    due.append(path)
        return due

    def settle(self, path: Path, results: list[Result], took_ns: int) -> None:
        """Take in what became of a file, or of each member of it."""
        watched, now_ns = self._files[path], time.time_ns()
        errors = [result for result in results if result.entry.state == "error"]
        watched.state, watched.since_ns, watched.due_ns = "error" if errors else "finished", now_ns, None
        watched.may_go = bool(results) and all(r.entry.rows and not r.entry.rejected for r in results)
        if not errors:
            watched.due_ns = now_ns + _REST_FACTOR * took_ns
        elif any(error.may_pass for error in errors):
            watched.due_ns = now_ns + min(_RETRY_NS << min(watched.failures, 20), _RETRY_MAX_NS)
            watched.failures += 1
        if not any(result.file.path == path and not result.file.member for result in results):
            self._announce(path, watched)
            for count in ("rows", "stored", "passed", "rejected"):
                setattr(self.news[path], count, sum(getattr(result.entry, count) for result in results))
            self.news[path].reason = errors[0].entry.reason if errors else None

    def expired(self, now_ns: int) -> list[Path]:
        if self._delete_after_ns is None:
            return []
        finished = ((path, one) for path, one in self._files.items() if one.state == "finished" and one.may_go)
        return [path for path, watched in finished if now_ns - watched.since_ns >= self._delete_after_ns]

    def delete(self, intake: Intake, path: Path) -> None:
        """Delete a file if all its content, read anew, has been loaded without a reject."""
        watched = self._files[path]
        try:
            with refusing():
                for file in members(path):
                    found = identity.matches(file, intake.known(self._source, identity.heads(file), str(file)))
                    is_whole = any(match.is_whole_file and match.load.finished for match in found)
                    watched.may_go &= is_whole and not any(match.load.rejected for match in found)
                if watched.may_go and ((stat := path.stat()).st_size, stat.st_mtime_ns) == (
                    watched.size,
                    watched.modified_ns,
                ):
                    path.unlink()
                    log.info("Deleted %s, which is loaded", path)
        except RefusedError as error:
            log.warning("%s is not deleted, as %s", path, error)
        watched.may_go = False

    def _warn(self, error: OSError) -> None:
        if error.filename not in self._warned:
            self._warned.add(error.filename)
            log.warning("%s cannot be watched: %s", error.filename, error.strerror)

    def _announce(self, path: Path, watched: _Watched) -> None:
        self.news[path] = Entry(
            source=self._source,
            path=str(File(path)),
            state=watched.state,
            size=watched.size,
            modified_ns=watched.modified_ns,
        )
