"""`ticklane load`: loads or previews files, and tells the user."""

import contextlib
import gc
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import structs
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from feeds.files.bars import check_length
from feeds.files.loader import Loader, Result
from feeds.files.opening import File, members, refusing, walk
from feeds.files.ordering import ordered
from feeds.files.reading import check_choices, find_reading
from feeds.files.rows import BAR_COLUMNS
from feeds.files.survey import SHOWN_TICKS, Survey, Surveyor
from lanes.choices import Choices, RefusedError
from lanes.loading import Entry, Intake
from lanes.table import SeriesTable
from lanes.tick import plain_fields
from ticklane import api, decoding, lean, terminal
from ticklane.errors import TicklaneError
from ticklane.intakes import with_intake
from ticklane.settings import Settings

_QUIET_FILES = 20


def prepare[T: Choices](settings: Settings, choices: T) -> T:
    """Check the options, and complete them from the source's own settings."""
    if choices.format == "fix" and (own := settings.sources.get(choices.source)) and own.format == "fix":
        choices = structs.replace(
            choices, price_scale=choices.price_scale or own.price_scale, symbol_tag=choices.symbol_tag or own.symbol_tag
        )
    try:
        check_choices(choices)
    except ValueError as error:
        raise TicklaneError(str(error)) from None
    lean.share_one_heap()
    lean.start()
    gc.freeze()
    # Live ticks go first.
    os.nice(10)
    return choices


def new_table(settings: Settings) -> SeriesTable:
    return SeriesTable(settings.policy(), lanes=1, capacity=settings.series_max)


def unpack(paths: Sequence[Path], source: str) -> tuple[list[File], list[Result]]:
    """Give the files at some paths, with each member of a zip file, and the paths that cannot be opened."""
    files, failed = list[File](), list[Result]()
    for path in paths:
        try:
            files += members(path)
        except RefusedError as error:
            entry = Entry(source=source, path=str(File(path)), state="error", reason=str(error))
            failed.append(Result(File(path), entry, may_pass=error.may_pass))
    return files, failed


def _find(paths: Sequence[Path]) -> list[Path]:
    try:
        found = [file for path in paths for file in (walk(path.resolve()) if path.is_dir() else [path.absolute()])]
    except OSError as error:
        raise TicklaneError(f"{error.filename}: {error.strerror}") from None
    if not found:
        raise TicklaneError(f"There are no files in {', '.join(map(str, paths))}")
    return list(dict.fromkeys(Path(os.path.normpath(path)) for path in found))


def summary(result: Result, noun: str = "ticks") -> str:
    entry = result.entry
    if entry.state == "error":
        return str(entry.reason)
    if result.is_known:
        return f"already loaded{f', as {entry.reason}' if entry.reason else ''}" if entry.rows else "it has no rows"
    counts = {
        "already there": entry.rows - result.added - entry.passed - entry.rejected,
        "without a price or quote": entry.passed,
        "rejected": entry.rejected,
    }
    return ", ".join([f"{result.added:,} {noun} loaded", *(f"{n:,} {what}" for what, n in counts.items() if n > 0)])


def _short(file: File) -> str:
    return str(file).removeprefix(f"{Path.cwd()}/")


class _Report:
    def __init__(self, files: list[File], progress: Progress, noun: str) -> None:
        self.waiting, self.counts = dict.fromkeys(files), Counter[str]()
        shares = Counter(file.path for file in files)
        self._sizes = {file: file.path.stat().st_size / shares[file.path] + 10_000 for file in files}
        self._progress, self._noun, self._done = progress, noun, dict[File, float]()
        self._task = progress.add_task("reading", total=sum(self._sizes.values()))
        self._started, self._rows = time.monotonic(), 0

    def advance(self, file: File, share: float, rows: int) -> None:
        step, self._done[file], self._rows = share - self._done.get(file, 0), share, self._rows + rows
        rate = self._rows / (time.monotonic() - self._started)
        counters = f"{self._rows:,} rows  {rate:,.0f}/s" if self._rows else None
        self._progress.update(self._task, advance=step * self._sizes.get(file, 0), description=counters)

    def done(self, result: Result) -> None:
        self.advance(result.file, 1, 0)
        self.waiting.pop(result.file, None)
        is_refused, rejected = result.entry.state == "error", result.entry.rejected * bool(result.rejects)
        self.counts.update(files=1, added=result.added, refused=is_refused, rejected=rejected, known=result.is_known)
        lines = [f"{_short(result.file)}: {summary(result, self._noun)}", *(f"  {line}" for line in result.rejects)]
        if is_refused or rejected:
            for line in lines:
                self._progress.console.print(terminal.cell(line, "red" if is_refused else "yellow"), soft_wrap=True)
        elif len(self._sizes) <= _QUIET_FILES:
            # Where both go to the terminal, only the bar's own console can write above the bar.
            console = Console()
            console = self._progress.console if console.is_terminal and not self._progress.disable else console
            console.print(terminal.cell(lines[0]), soft_wrap=True)


def load(settings: Settings, paths: Sequence[Path], choices: Choices) -> None:
    choices = prepare(settings, choices)
    files, failed = unpack(_find(paths), choices.source)
    console, noun, started = Console(stderr=True), "bars" if choices.candles else "ticks", time.monotonic()
    counters = TextColumn("{task.description}")
    columns = (BarColumn(), TaskProgressColumn(), counters, TimeRemainingColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as progress:
        report, table = _Report(files, progress, noun), new_table(settings)

        def work(intake: Intake) -> None:
            if failed:
                intake.note([result.entry for result in failed])
            table.remap(intake.mapping())
            Loader(intake, table, choices, report).load(list(report.waiting))

        for result in failed:
            report.done(result)
        if files:
            with_intake(settings, work)
    counts = report.counts
    if counts["files"] > 1:
        known = f" {counts['known']:,} had nothing new." * bool(counts["known"])
        took = f"{time.monotonic() - started:.1f} s"
        print(f"Loaded {counts['added']:,} {noun} from {counts['files']:,} files in {took}.{known}")
    problems = [f"{counts['refused']:,} of {counts['files']:,} files were refused."] * bool(counts["refused"])
    problems += [f"{counts['rejected']:,} rows were rejected, and are in ticklane.rejects."] * bool(counts["rejected"])
    if problems:
        raise TicklaneError(" ".join(problems))


def _shown_rows(survey: Survey, table: SeriesTable, choices: Choices) -> Iterator[dict[str, object]]:
    ticks = survey.shown
    if survey.reading.layout.repeats:
        ticks = next(ordered(survey, table, {}), ticks)
        ticks = ticks.take(ticks["arrival"].argsort()[:SHOWN_TICKS])
    for tick in ticks:
        name = table.names[tick["slot"]]
        fields: dict[str, object] = dict(plain_fields(tick, name.series.partition(":")[2], name.point))
        if choices.candles:
            fields = {key: fields[key] for key in ("symbol", "point", "time") if key in fields}
            fields |= {key: value for key, at in BAR_COLUMNS.items() if (value := float(tick["values"][at])) == value}
        yield fields | {"time": api.iso(int(tick["time"]))}


def _preview(survey: Survey, table: SeriesTable, choices: Choices) -> None:
    rows, extents = list(_shown_rows(survey, table, choices)), survey.extents
    names = list(dict.fromkeys(name for row in rows for name in row))
    console = Console(width=None if sys.stdout.isatty() else 1_000)
    console.print(terminal.cell(f"{_short(survey.file)}: {survey.reading.describe()}"), soft_wrap=True)
    if rows:
        console.print(terminal.table(names, ([row.get(name) for name in names] for row in rows), left=2))
        span = f"from {api.iso(int(extents['first'].min()))} to {api.iso(int(extents['last'].max()))}"
        series = len({span.name.series for span in survey.spans})
        print(f"{survey.spool.count:,} {'bars' if choices.candles else 'ticks'} of {series:,} series {span}")
    print(f"{survey.passed:,} rows without a price or quote, {survey.rejected:,} rejected")
    for line in survey.describe_rejects():
        console.print(terminal.cell(f"  {line}", "yellow"), soft_wrap=True)


def dry_run(settings: Settings, paths: Sequence[Path], choices: Choices) -> None:
    choices = prepare(settings, choices)
    files, failed = unpack(_find(paths), choices.source)
    problems, table = {result.file: str(result.entry.reason) for result in failed}, new_table(settings)
    table.remap(decoding.saved_map(settings.folder))
    surveyor = Surveyor(table, choices)
    for file in files:
        try:
            with refusing():
                if not (reading := find_reading(file, choices)):
                    print(terminal.cell(f"{_short(file)}: it has no rows"))
                    continue
                with contextlib.closing((survey := surveyor.survey(file, reading, 0, lambda _: None)).spool):
                    if choices.candles:
                        check_length(survey.spool.slices(), choices.candles)
                    _preview(survey, table, choices)
            if survey.rejected:
                problems[file] = f"{survey.rejected:,} rows would be rejected"
        except RefusedError as error:
            problems[file] = str(error)
    if problems:
        raise TicklaneError("\n".join(str(terminal.cell(f"{_short(file)}: {why}")) for file, why in problems.items()))
