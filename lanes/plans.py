"""Which instance of a fleet has which series, and the steps by which that changes.

A move is first announced as `coming`, so that its takers subscribe. It then becomes an era, which starts at a tick
time. Once late ticks of the era before can no longer be fresh, that one closes and is dropped.
"""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from lanes.units import SECOND

RULES_MAX, ERAS_MAX = 10_000, 16
# The end of a fence that its instance has yet to learn of.
OPEN = 2**63 - 1
# Every instance has to hear of a cut before its time comes.
_NOTICE_NS, _LEAD_MAX_NS = SECOND // 2, 5 * SECOND
# Clocks may differ by this much.
_CLOCKS_NS = SECOND
# An instance gets its share back once it has been sound for this long.
RETURN_NS = 30 * SECOND
_FENCES_MAX, _SCOPE_SERIES_MAX = 1_000, 100

type Scope = list[tuple[str | None, str | None]]


class Assignment(Struct, frozen=True):
    """A rule's key is a source or a series. The catch-all has whatever no rule names."""

    catch_all: str
    rules: dict[str, str] = {}

    @property
    def instances(self) -> set[str]:
        return {self.catch_all, *self.rules.values()}

    def owner(self, name: str) -> str:
        """Give the owner of a series, or of a source's rejects and new listings."""
        return self.rules.get(name) or self.rules.get(name.partition(":")[0]) or self.catch_all

    def renamed(self, names: Mapping[str, str]) -> Assignment:
        rules = {key: names.get(owner, owner) for key, owner in self.rules.items()}
        return Assignment(names.get(self.catch_all, self.catch_all), rules)

    def given(self, keys: list[str], instance: str) -> Assignment:
        """A source takes its series with it, and * names the catch-all."""
        sources = {key for key in keys if ":" not in key}
        rules = {key: owner for key, owner in self.rules.items() if key.partition(":")[0] not in sources}
        rules |= {key: instance for key in keys if key != "*"}
        return Assignment(instance if "*" in keys else self.catch_all, rules)

    def keys_of(self, instance: str) -> list[str]:
        own = sorted(key for key, owner in self.rules.items() if owner == instance)
        return ["*"] * (self.catch_all == instance) + own


class Era(Struct, frozen=True):
    """It has the ticks from a tick time on. The first also has all earlier ones, and those without a time."""

    from_ns: int
    made_ns: int
    assignment: Assignment


class Fence(Struct, frozen=True):
    """The perishable ticks that reached an instance in this span are another's, and are not stored."""

    instance: str
    from_ns: int
    until_ns: int = OPEN


class Hole(Struct, frozen=True):
    """What a dead instance has missed, until its taker has recorded the gap."""

    taker: str
    from_ns: int
    scope: Scope
    made_ns: int
    lead_ns: int


class Beat(Struct, frozen=True, kw_only=True):
    """An instance's heartbeat. `version` is of the plan that it follows, and every tick before `safe_ns` is stored."""

    time_ns: int
    sound_since_ns: int | None = None
    version: int = 0
    # The version of the store's plan that it knows.
    written: int = 0
    safe_ns: int = 0
    lead_ns: int = 0
    is_stopped: bool = False
    # It has been unable to take ticks for a while.
    is_deaf: bool = False
    rate: float = 0
    pending: int = 0
    http: str = ""


def _lead_ns(beats: list[Beat]) -> int:
    """Give how far ahead the clocks of the sources may be."""
    return min(max([0, *(beat.lead_ns for beat in beats)]), _LEAD_MAX_NS)


class Plan(Struct, frozen=True, kw_only=True):
    """Version 0 is that of a lone daemon, and binds nobody. `members` has each instance's count of lanes.

    `wanted` is what the operator has asked for, and `stand_ins` says who has a dead instance's share for now.
    """

    version: int = 0
    since_ns: int
    members: dict[str, int]
    wanted: Assignment
    stand_ins: dict[str, str] = {}
    drained: list[str] = []
    eras: list[Era]
    coming: Assignment | None = None
    is_closing: bool = False
    fences: list[Fence] = []
    holes: list[Hole] = []

    @classmethod
    def alone(cls, instance: str, lanes: int, since_ns: int) -> Self:
        own = Assignment(instance)
        return cls(since_ns=since_ns, members={instance: lanes}, wanted=own, eras=[Era(0, 0, own)])

    @property
    def assignments(self) -> list[Assignment]:
        return [*(era.assignment for era in self.eras), *filter(None, [self.coming])]

    @property
    def writing(self) -> Assignment:
        """Who writes each series to the store. That changes hands as soon as a move is announced."""
        return self.assignments[-1]

    @property
    def target(self) -> Assignment:
        return self.wanted.renamed(self.stand_ins)

    @property
    def involved(self) -> set[str]:
        return set[str]().union(*(assignment.instances for assignment in self.assignments))

    def keys_of(self, instance: str) -> set[str]:
        return {key for assignment in self.assignments for key in assignment.keys_of(instance)}

    def scope_of(self, instance: str) -> Scope:
        """Give the sources and symbols of the gaps that an instance's absence leaves."""
        if "*" in (keys := self.keys_of(instance)):
            return [(None, None)]
        is_few = len(keys) <= _SCOPE_SERIES_MAX
        parts = (key.partition(":") for key in sorted(keys))
        return list(dict.fromkeys((source, symbol or None if is_few else None) for source, _, symbol in parts))

    def is_fenced(self, instance: str) -> bool:
        return any(fence.instance == instance and fence.until_ns == OPEN for fence in self.fences)

    def joined(self, instance: str, lanes: int, since_ns: int) -> Plan:
        """A newcomer may have taken ticks, from its start until it knew of the fleet."""
        fences = [Fence(instance, max(self.since_ns, since_ns))] * (instance not in self.members)
        return replace(self, members=self.members | {instance: lanes}, fences=[*self.fences, *fences])

    def without(self, instance: str) -> Plan:
        members = {name: lanes for name, lanes in self.members.items() if name != instance}
        return replace(self, members=members, drained=[name for name in self.drained if name != instance])

    def unfenced(self, instance: str, now_ns: int) -> Plan:
        fences = [
            replace(one, until_ns=now_ns) if (one.instance, one.until_ns) == (instance, OPEN) else one
            for one in self.fences
        ]
        return replace(self, fences=fences[-_FENCES_MAX:])

    def taken_over(self, dead: str, last: Beat | None, taker: str, now_ns: int) -> Plan:
        names, safe_ns = {dead: taker}, last.safe_ns if last else self.since_ns
        fence = Fence(dead, max(now_ns - _CLOCKS_NS, last.time_ns if last else 0))
        holes = [replace(hole, taker=names.get(hole.taker, hole.taker)) for hole in self.holes]
        return replace(
            self,
            stand_ins={gone: names.get(one, one) for gone, one in self.stand_ins.items() if gone != taker} | names,
            eras=[replace(era, assignment=era.assignment.renamed(names)) for era in self.eras],
            coming=self.coming and self.coming.renamed(names),
            fences=[*self.fences, fence],
            holes=[*holes, Hole(taker, safe_ns, self.scope_of(dead), now_ns, _lead_ns([last] if last else []))],
        )

    def advanced(self, beats: Mapping[str, Beat], now_ns: int, max_age_ns: int) -> Plan:
        """Take the next step of the moves, if one is due. `beats` are those of the instances that are alive."""

        def is_sound(name: str, for_ns: int = 0) -> bool:
            since_ns = beats[name].sound_since_ns if name in beats else None
            return since_ns is not None and now_ns - since_ns >= for_ns and not self.is_fenced(name)

        if back := [name for name in self.stand_ins if is_sound(name, RETURN_NS)]:
            return replace(self, stand_ins={gone: one for gone, one in self.stand_ins.items() if gone not in back})
        if all(name in beats and beats[name].version == self.version for name in self.involved):
            if self.is_closing:
                return replace(self, eras=self.eras[1:], is_closing=False)
            # Reads go by the store's plan, so that has to be the same.
            if self.coming and all(beats[name].written == self.version for name in self.involved):
                lead_ns = _lead_ns([beats[name] for name in self.involved])
                from_ns = max(now_ns + lead_ns + _NOTICE_NS, self.eras[-1].from_ns + 1)
                return replace(self, eras=[*self.eras, Era(from_ns, now_ns, self.coming)], coming=None)
            if self.eras[1:] and now_ns > self.eras[1].from_ns + max_age_ns and all(map(is_sound, self.involved)):
                return replace(self, is_closing=True)
        may_start = not self.coming and not self.is_closing and len(self.eras) < ERAS_MAX
        if may_start and (target := self.target) != self.writing and all(name in beats for name in target.instances):
            return self if any(map(self.is_fenced, target.instances)) else replace(self, coming=target)
        return self
