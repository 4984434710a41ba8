"""How a source's own messages are to be read, as the settings say it."""

from msgspec import Struct, field


class Rule(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Makes a tick of each JSON message, or each item of a list in it, that has the values `where` asks for.

    A rule with no `fields` passes such messages over. docs/feeds.md explains each key.
    """

    where: dict[str, str | int | bool] = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)
    sides: dict[str, str] = field(default_factory=dict)
    symbol: str | None = None
    symbol_after: str | None = None
    time_format: str | None = None
    tz: str | None = None
    price_scale: float = 1


class Decoding(Rule, frozen=True, kw_only=True):
    format: str = "ticks"
    rules: tuple[Rule, ...] = ()
    symbol_tag: int | None = None


class Kafka(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    brokers: str
    topics: tuple[str, ...]
    group: str | None = None
    options: dict[str, str | int | bool] = field(default_factory=dict)
