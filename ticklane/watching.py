"""`ticklane load --watch`, which is also what the daemon runs for each `[watch]` table."""

import logging
import time
from collections import defaultdict
from pathlib import Path

from feeds.files.loader import Loader, Result
from feeds.files.opening import File
from feeds.files.watching import Watcher
from lanes.loading import Intake
from lanes.units import SECOND
from ticklane import loading
from ticklane.errors import TicklaneError
from ticklane.intakes import with_intake
from ticklane.settings import Settings, Watch

log = logging.getLogger("ticklane")

_LOOK_S = 0.5
_RETRY_S = 5
# Looking at a large tree may take a twentieth of the time.
_REST_FACTOR = 20


class _Round:
    """One turn at the store, which goes on from where it was if the writer changes."""

    def __init__(self, settings: Settings, watch: Watch, watcher: Watcher, paths: list[Path]) -> None:
        self._settings, self._watch, self._watcher = settings, watch, watcher
        self._files, failed = loading.unpack(paths, watch.source)
        self._results = defaultdict[Path, list[Result]](list, {path: [] for path in paths})
        for result in failed:
            watcher.news[result.file.path] = result.entry
            self.done(result)

    def advance(self, file: File, share: float, rows: int) -> None:
        pass

    def done(self, result: Result) -> None:
        self._results[result.file.path].append(result)
        level = logging.WARNING if result.entry.state == "error" or result.rejects else logging.INFO
        log.log(level, "%s: %s", result.file, "; ".join([loading.summary(result), *result.rejects]))

    def run(self, intake: Intake) -> None:
        watcher, started_ns = self._watcher, time.time_ns()
        self._tell(intake)
        done = {result.file for results in self._results.values() for result in results}
        if files := [file for file in self._files if file not in done]:
            (table := loading.new_table(self._settings)).remap(intake.mapping())
            Loader(intake, table, self._watch, self).load(files)
        self._files = []
        for path in list(self._results):
            watcher.settle(path, self._results.pop(path), (time.time_ns() - started_ns) // max(len(files), 1))
        for path in watcher.expired(time.time_ns()):
            watcher.delete(intake, path)
        self._tell(intake)

    def _tell(self, intake: Intake) -> None:
        if news := self._watcher.news:
            intake.note(list(news.values()))
            news.clear()


def run(settings: Settings, watch: Watch, *, daemon_only: bool = False) -> None:
    watch = loading.prepare(settings, watch)
    if not (folder := Path(watch.dir).expanduser().resolve()).is_dir() and not daemon_only:
        raise TicklaneError(f"{watch.dir}: there is no such folder")
    watcher = Watcher(
        folder, watch.source, patterns=watch.match, quiet_ns=watch.quiet_ns, delete_after_ns=watch.delete_after_ns
    )
    is_new = True
    log.info("Watching %s for the source %s", folder, watch.source)
    while True:
        try:
            if is_new:
                watcher.recall(
                    with_intake(settings, lambda i: i.entries(watch.source), claim=False, daemon_only=daemon_only)
                )
                is_new = False
            due, looked_ns = watcher.look(now_ns := time.time_ns()), time.time_ns()
            if due or watcher.news or watcher.expired(now_ns):
                with_intake(
                    settings, _Round(settings, watch, watcher, due).run, claim=bool(due), daemon_only=daemon_only
                )
            time.sleep(max(_LOOK_S, _REST_FACTOR * (looked_ns - now_ns) / SECOND))
        except TicklaneError as error:
            log.warning("Trying again: %s", error)
            time.sleep(_RETRY_S)
