"""What a user may say about files, and the error that asks for more."""

from typing import Literal

from msgspec import Struct, field


class Choices(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The options of `ticklane load`, which are also the keys of a `[watch]` table."""

    source: str
    format: str | None = None
    columns: str | None = None
    map: dict[str, str] = field(default_factory=dict)
    symbol: str | None = None
    tz: str | None = None
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    price_scale: float | None = None
    symbol_tag: int | None = None
    candles: Literal["1m", "1d"] | None = None
    of: Literal["trade", "mid"] = "trade"
    fill: bool = False
    replace: bool = False


class RefusedError(Exception):
    """Nothing of a file is loaded, for a reason that the message names. One that `may_pass` is worth a retry."""

    def __init__(self, message: str, *, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass
