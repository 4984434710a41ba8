"""Who may see which series. store/views.py holds the same rule for SQL."""

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from msgspec import Struct

from lanes.names import NAME, NAME_RULE, any_of, literal_start

PARTIES_MAX, ROUTES_MAX = 10_000, 50_000
# A token's role is one of these, or a party.
ADMIN, METRICS = "admin", "metrics"

# The party that the running read is for. None is the daemon's operator, who sees everything.
READER = ContextVar[str | None]("reader", default=None)


def check_party(text: str) -> str:
    if not re.fullmatch(f"{NAME.pattern}/{NAME.pattern}", text):
        raise ValueError(f"{text[:140]!r} is not a party: write tenant/party, such as acme/fx, each of {NAME_RULE}")
    return text


def prefix_of(party: str) -> str:
    """Give the start of a party's subjects."""
    return f"party.{party.replace('/', '.')}."


def inbox_of(party: str) -> str:
    return f"{prefix_of(party)}inbox"


def digest_of(token: str) -> bytes:
    """A token has 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Token(Struct, frozen=True):
    """`rate` is in requests a second."""

    digest: bytes
    role: str
    rate: int
    is_revoked: bool


class Rules(Struct, frozen=True):
    """What the store says: each party's patterns, each owned source's party, the tokens, and paused series."""

    routes: dict[str, list[str]] = {}
    owners: dict[str, str] = {}
    tokens: list[Token] = []
    paused: list[str] = []


_compiled = functools.lru_cache(ROUTES_MAX)(lambda pattern: any_of([pattern]))


class Access:
    """It never changes, so any thread may use it. Without `rules`, the store has yet to be heard from.

    `owners` come from the settings and beat the store's. An empty one gives a source up.
    """

    def __init__(self, rules: Rules | None = None, owners: Mapping[str, str] | None = None) -> None:
        self.rules, known = rules, rules or Rules()
        self.routes, self.tokens = known.routes, {token.digest: token for token in known.tokens}
        self.owners = {source: party for source, party in {**known.owners, **(owners or {})}.items() if party}
        self.parties = sorted({*self.routes, *self.owners.values()})
        # Patterns are filed under the text before their first wildcard.
        self._whole, self._by_start = defaultdict[str, set[str]](set), dict[str, dict[str, set[str]]]()
        for party, patterns in self.routes.items():
            for pattern in patterns:
                if (start := literal_start(pattern)) == pattern:
                    self._whole[pattern].add(party)
                else:
                    self._by_start.setdefault(start, {}).setdefault(pattern, set()).add(party)
        self._lengths = sorted({len(start) for start in self._by_start})

    def audience(self, series: str) -> frozenset[str]:
        return frozenset().union(*self._groups(series))

    def sees(self, party: str | None, series: str) -> bool:
        return party is None or any(party in group for group in self._groups(series))

    def grants(self, party: str | None) -> object:
        """Give something that differs whenever what a party sees may differ."""
        return party and (self.routes.get(party), self.owners)

    def _groups(self, series: str) -> Iterator[set[str]]:
        source = series.partition(":")[0]
        if owner := self.owners.get(source):
            yield {owner}
        if series in self._whole:
            yield self._whole[series]
        for length in self._lengths:
            for pattern, parties in self._by_start.get(series[:length], {}).items() if length <= len(series) else ():
                if pattern[length:] != "*" and not _compiled(pattern).fullmatch(series):
                    continue
                # Only a pattern that spells out an owned source takes it to another tenant.
                if owner and length <= len(source):
                    yield {party for party in parties if party.partition("/")[0] == owner.partition("/")[0]}
                else:
                    yield parties
