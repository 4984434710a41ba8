"""What is to be done with one file, given what has been loaded before."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from feeds.files import identity
from feeds.files.bars import check_length
from feeds.files.opening import File
from feeds.files.ordering import ORDER
from feeds.files.overlap import Overlap
from feeds.files.reading import Reading, find_reading
from feeds.files.survey import Survey, Surveyor
from lanes.choices import Choices, RefusedError
from lanes.loading import Intake, Load, Span


@dataclass(slots=True, kw_only=True)
class Plan:
    """`kept` are the file's earlier loads that stay. With no `survey` there is nothing to load.

    `before` gives each slot's last trade before the file, where its rows repeat that.
    """

    file: File
    kept: list[Load] = field(default_factory=list)
    withdrawn: list[tuple[Load, bool]] = field(default_factory=list)
    survey: Survey | None = None
    load: Load | None = None
    overlap: Overlap = field(default_factory=Overlap)
    cleared: list[Span] = field(default_factory=list)
    before: dict[int, tuple[float, float]] = field(default_factory=dict)

    @property
    def own(self) -> list[int]:
        loads = [*self.kept, *(load for load, _ in self.withdrawn), self.load]
        return [load.id for load in loads if load and load.id]


def _earlier(intake: Intake, file: File, heads: list[bytes], choices: Choices) -> list[identity.Match]:
    found = identity.matches(file, intake.known(choices.source, heads, str(file)))
    # Naming another symbol asks for another load, unless it is to mend a wrong one.
    same = [match for match in found if not choices.symbol or match.load.symbol in (None, choices.symbol)]
    return found if choices.replace and not same else same


def _reading(file: File, choices: Choices, earlier: list[Load]) -> Reading | None:
    """A file that has been renamed keeps its symbol."""
    if earlier and earlier[0].symbol and not choices.symbol:
        choices = structs.replace(choices, symbol=earlier[0].symbol)
    return find_reading(file, choices)


def make_plan(
    intake: Intake,
    surveyor: Surveyor,
    file: File,
    heads: list[bytes],
    choices: Choices,
    advance: Callable[[float], None],
) -> Plan:
    found, plan = _earlier(intake, file, heads, choices), Plan(file=file)
    if choices.replace:
        # A replacement that was cut short has already withdrawn the rest.
        found, plan.withdrawn = (
            [m for m in found if not m.load.finished],
            [(m.load, False) for m in found if m.load.finished],
        )
    plan.kept = [match.load for match in found if match.load.finished]
    plan.withdrawn += [(match.load, True) for match in found if match.load.finished and match.is_cut]
    is_loaded = any(match.is_whole_file and match.load.finished for match in found)
    try:
        reading = _reading(file, choices, [] if choices.replace else [match.load for match in found])
    except RefusedError:
        if is_loaded:
            return plan
        raise
    if not reading:
        return plan
    if (
        (first := next((load for load in plan.kept if load.first), None))
        and (surveyor.first(file, reading) != first.first or (first.candles, first.of) != (choices.candles, choices.of))
        and not any(is_tail and load.tail_rows == load.rows for load, is_tail in plan.withdrawn)
    ):
        raise RefusedError(
            f"it was loaded as {first.path} with options that read it otherwise. Pass --replace to load it anew."
        )
    if is_loaded and not choices.fill:
        return plan
    lines = [match.load.lines - match.is_cut for match in found if match.load.finished]
    plan.survey = survey = surveyor.survey(file, reading, 0 if is_loaded else max(lines, default=0), advance)
    if choices.candles:
        check_length(survey.spool.slices(), choices.candles)
    plan.load = None if is_loaded else _new_load(survey, heads[-1], choices)
    for cut_short in (match.load for match in found if not match.load.finished):
        if plan.load and not plan.load.id and _goes_on(cut_short, plan.load):
            plan.load = cut_short
        else:
            plan.withdrawn.append((cut_short, False))
            if plan.load:
                plan.load.mode = plan.load.mode or cut_short.mode
    return plan


def _goes_on(earlier: Load, load: Load) -> bool:
    facts = ("size", "tail", "first", "symbol", "from_line", "rows", "order", "candles", "of")
    return all(getattr(earlier, fact) == getattr(load, fact) for fact in facts) and load.mode in (None, earlier.mode)


def _new_load(survey: Survey, head: bytes, choices: Choices) -> Load:
    return Load(
        source=choices.source,
        path=str(survey.file),
        head=head,
        size=survey.content.size,
        digest=survey.content.hash.digest(),
        tail=survey.content.tail,
        tail_rows=survey.tail_rows,
        first=survey.first,
        symbol=survey.reading.symbol,
        from_line=survey.from_line,
        lines=survey.lines,
        rows=survey.rows,
        passed=survey.passed,
        rejected=survey.rejected,
        mode="replace" if choices.replace else "fill" if choices.fill else None,
        candles=choices.candles,
        of=choices.of,
        order=ORDER,
    )
