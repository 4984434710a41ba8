"""Settings, from options, TICKLANE_* variables and ticklane.toml, in that order of precedence."""

import contextlib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
import platformdirs
from msgspec import Meta, Struct, field, structs

from lanes import formulas
from lanes.access import check_party
from lanes.choices import Choices
from lanes.names import NAME, NAME_RULE, any_of
from lanes.policy import Class, Policy, StoreKind
from lanes.rules import Decoding, Kafka
from lanes.session import Session, zone_named
from lanes.units import duration_ns, size_bytes
from ticklane.errors import TicklaneError

DEFAULT_FILE = Path("ticklane.toml")
DEFAULT_HTTP = "127.0.0.1:8700"
_SECRETS = re.compile(
    r"""(?P<user>\w://[^:/@\s,]*:)\S*(?=@) | (?P<token>(?:nats|tls|wss?)://)[^:/@\s,]+(?=@)
    | (?P<query>[?&]\w*password=)[^\s&]* | (?P<key>password\s*=\s*)(?:'(?:\\.|[^'])*'|\S+)
    | (?P<bearer>\btl_[0-9a-f]+_)[0-9a-f]+""",
    re.VERBOSE,
)


# The setting `token`, and the options of a Kafka client that hold a secret.
_SECRET_KEY = re.compile(r"^token$|^(sasl|ssl)\..*(password|secret|pem|config|passphrase)$")


def mask(text: str) -> str:
    """Hide the passwords and tokens in any URLs or connection strings."""
    return ",".join(
        _SECRETS.sub(r"\g<user>\g<token>\g<query>\g<key>\g<bearer>***", part)
        for part in re.split(r",(?=\s*\w+://)", text)
    )


def _folder(for_root: str, for_user: Callable[[str], Path]) -> str:
    # Root's home is closed to the account that PostgreSQL runs as.
    return f"/var/{for_root}/ticklane" if os.geteuid() == 0 else str(for_user("ticklane"))


def _read[T](key: str, reader: Callable[[str], T], text: str) -> T:
    try:
        return reader(text)
    except ValueError as error:
        raise TicklaneError(f"{key}: {error}") from None


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{text!r} is not HOST:PORT, for example 127.0.0.1:8700")
    return host.strip("[]"), int(port)


def split_nats(text: str) -> list[str]:
    urls = [url.strip() for url in text.split(",")]
    with contextlib.suppress(ValueError):
        if all(url.scheme in ("nats", "tls") and url.hostname and url.port != 0 for url in map(urlsplit, urls)):
            return urls
    # The text is not repeated, since it may hold a password.
    raise TicklaneError("nats: write URLs such as nats://host:4222 or tls://host:4222, with commas between them")


class ClassSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    match: tuple[str, ...] = ()
    max_age: str = "5s"
    interval: str = "100ms"
    store: StoreKind = "ticks"
    backlog: Literal["keep", "drop"] = "keep"
    window: str = "10m"
    window_ticks: Annotated[int, Meta(ge=0, le=1_000_000)] = 600
    keep_ticks: str = "forever"
    silent_after: str = "15m"
    timezone: str = "UTC"
    session: str = "00:00-24:00 Mon-Sun"

    def compile(self, name: str) -> Class:
        def span(key: str) -> int:
            return _read(f"class.{name}.{key}", duration_ns, getattr(self, key))

        if bool(self.match) == (name == "default"):
            rule = "takes the rest, so it has no patterns" if self.match else 'needs patterns, such as ["cme:*"]'
            raise TicklaneError(f"class.{name}.match: this class {rule}")
        zone = _read(f"class.{name}.timezone", zone_named, self.timezone)
        return Class(
            name=name,
            match=any_of(self.match),
            max_age_ns=span("max_age"),
            interval_ns=span("interval"),
            store=self.store,
            drops_backlog=self.backlog == "drop",
            window_ns=span("window"),
            window_ticks=self.window_ticks,
            keep_ticks_ns=span("keep_ticks"),
            silent_after_ns=span("silent_after"),
            session=_read(f"class.{name}.session", lambda text: Session.parse(text, zone), self.session),
        )


class SourceSettings(Decoding, frozen=True, kw_only=True):
    contiguous_seq: bool = False
    unmapped: Literal["keep", "reject"] = "keep"
    kafka: Kafka | None = None
    owner: str | None = None
    symbol_in_subject: bool = False


class DerivedSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    price: str
    max_age: str | None = None

    def compile(self, name: str) -> formulas.Formula:
        max_age_ns = _read(f"derived.{name}.max_age", duration_ns, self.max_age) if self.max_age else None
        series = name if ":" in name else f"derived:{name}"
        return _read(f"derived.{name}", lambda text: formulas.parse(series, text, max_age_ns), self.price)


class Watch(Choices, frozen=True, kw_only=True):
    dir: str
    match: tuple[str, ...] = ("*",)
    quiet: str = "2s"
    delete_after: str | None = None

    @property
    def quiet_ns(self) -> int:
        return _read("watch.quiet", duration_ns, self.quiet)

    @property
    def delete_after_ns(self) -> int | None:
        return _read("watch.delete_after", duration_ns, self.delete_after) if self.delete_after else None


class Settings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """docs/settings.md explains each key."""

    nats: str | None = None
    store: str | None = None
    ticks_store: str | None = None
    http: str = DEFAULT_HTTP
    data: str = field(default_factory=lambda: _folder("lib", platformdirs.user_data_path))
    cache: str = field(default_factory=lambda: _folder("cache", platformdirs.user_cache_path))
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,32}\Z")] = "main"
    origins: tuple[str, ...] = ()
    token: str | None = None
    party: str | None = None
    nats_credentials: str | None = None
    nats_tls_ca: str | None = None
    nats_tls_cert: str | None = None
    nats_tls_key: str | None = None
    lanes: Annotated[int, Meta(ge=1, le=64)] = min(os.process_cpu_count() or 1, 4)
    ring_ticks: Annotated[int, Meta(ge=1_024, le=1 << 30)] = 1_400_000
    series_max: Annotated[int, Meta(ge=1, le=5_000_000)] = 1_000_000
    window_budget: str = "56MB"
    spill_limit: str = "10GB"
    durable_limit: str = "4GB"
    live_rate_max: Annotated[int, Meta(ge=1)] = 50_000
    derived: dict[str, DerivedSettings] = field(default_factory=dict)
    watches: tuple[Watch, ...] = field(default=(), name="watch")
    classes: dict[str, ClassSettings] = field(default_factory=dict, name="class")
    sources: dict[str, SourceSettings] = field(default_factory=dict, name="source")

    @property
    def folder(self) -> Path:
        return Path(self.data).expanduser().absolute()

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache).expanduser().absolute()

    @property
    def address(self) -> tuple[str, int]:
        return _read("http", _address, self.http)

    @property
    def spill_limit_bytes(self) -> int:
        return _read("spill_limit", size_bytes, self.spill_limit)

    @property
    def window_bytes(self) -> int:
        return _read("window_budget", size_bytes, self.window_budget)

    @property
    def durable_limit_bytes(self) -> int:
        return _read("durable_limit", size_bytes, self.durable_limit)

    def policy(self) -> Policy:
        default = self.classes["default"].compile("default")
        derived = tuple(one.compile(name) for name, one in self.derived.items())
        _read("derived", lambda _: formulas.check_cycles(derived), "")
        for formula in derived:
            tenant = self._tenant_of(formula.series)
            if owned := [one.series for one in formula.inputs if self._tenant_of(one.series) not in ("", tenant)]:
                raise TicklaneError(
                    f"derived: {formula.series} would show {owned[0]} to other tenants. Give its source that owner."
                )
        return Policy(
            derived=derived,
            owners={
                name: source.owner and _read(f"source.{name}.owner", check_party, source.owner)
                for name, source in self.sources.items()
                if source.owner is not None
            },
            strict_sources=frozenset(name for name, source in self.sources.items() if source.unmapped == "reject"),
            default=default,
            named=tuple(chosen.compile(name) for name, chosen in self.classes.items() if name != "default"),
            contiguous_sources=frozenset(name for name, source in self.sources.items() if source.contiguous_seq),
            sources_by_symbol=frozenset(name for name, source in self.sources.items() if source.symbol_in_subject),
            live_rate_max=self.live_rate_max,
        )

    def _tenant_of(self, series: str) -> str:
        return (self.sources.get(series.partition(":")[0], SourceSettings()).owner or "").partition("/")[0]

    def shown(self) -> dict[str, Any]:
        """Give the settings that have a value, with secrets masked."""
        keys: dict[str, Any] = msgspec.to_builtins(self)
        return _shown(keys)  # type: ignore[no-any-return]


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: "***" if _SECRET_KEY.search(k) else _shown(inner) for k, inner in value.items() if inner is not None}
    return (
        list(map(_shown, value))
        if isinstance(value, list | tuple)
        else mask(value)
        if isinstance(value, str)
        else value
    )


POLICY_KEYS = ("class", "source", "derived", "live_rate_max")
_SCALARS = [
    found.name
    for found in structs.fields(Settings)
    if found.encode_name not in ("class", "source", "origins", "watch", "derived")
]


def _convert[T](keys: object, kind: type[T], prefix: str) -> T:
    try:
        return msgspec.convert(keys, kind, strict=False)
    except msgspec.ValidationError as error:
        if unknown := re.match(r"Object contains unknown field `(.*)`", str(error)):
            raise TicklaneError(f"{prefix}{unknown[1]}: there is no such key") from None
        problem, _, key = str(error).partition(" - at `$.")
        raise TicklaneError(f"{(prefix + key.rstrip('`')).rstrip('.')}: {problem}") from None


def _tables(keys: dict[str, Any], kind: str) -> dict[str, dict[str, Any]]:
    tables = _convert(keys.pop(kind, {}), dict[str, Any], f"{kind}.")
    for name in tables:
        if not NAME.fullmatch(name):
            raise TicklaneError(f"{kind}.{name}: a name is {NAME_RULE}")
    return {name: _convert(table, dict[str, Any], f"{kind}.{name}.") for name, table in tables.items()}


def parse(text: str, overrides: Mapping[str, object] | None = None) -> Settings:
    """Read and check the text of a settings file."""
    keys = tomllib.loads(text) | dict(overrides or {})
    if isinstance(http := keys.get("http"), str):
        keys["http"] = http.removeprefix("http://").rstrip("/")
    classes, sources = _tables(keys, "class"), _tables(keys, "source")
    watches, derived = keys.pop("watch", []), _convert(keys.pop("derived", {}), dict[str, Any], "derived.")
    derived = {name: {"price": one} if isinstance(one, str) else one for name, one in derived.items()}
    classes = {"default": classes.get("default", {})} | classes
    settings = structs.replace(
        _convert(keys, Settings, ""),
        classes={k: _convert(classes["default"] | table, ClassSettings, f"class.{k}.") for k, table in classes.items()},
        derived={name: _convert(one, DerivedSettings, f"derived.{name}.") for name, one in derived.items()},
        watches=tuple(_convert(one, Watch, "watch.") for one in (watches if isinstance(watches, list) else [watches])),
        sources={name: _convert(table, SourceSettings, f"source.{name}.") for name, table in sources.items()},
    )
    _ = (
        settings.policy(),
        settings.address,
        settings.window_bytes,
        settings.spill_limit_bytes,
        settings.durable_limit_bytes,
        [(watch.quiet_ns, watch.delete_after_ns) for watch in settings.watches],
    )
    if settings.nats:
        split_nats(settings.nats)
    if settings.party:
        _read("party", check_party, settings.party)
    if settings.token and not re.fullmatch(r"[!-~]+", settings.token):
        raise TicklaneError("token: it has a space or some other character that no token has")
    if wrong := [origin for origin in settings.origins if not re.fullmatch(r"\w+://[^/*\s]+", origin)]:
        raise TicklaneError(f"origins: {wrong[0]!r} is not an origin. List each one, as https://charts.example")
    return settings


def load(config: str | os.PathLike[str] | None = None, **options: str | None) -> Settings:
    """Gather the settings. Options that are None are left to the environment and the file."""
    named = config or os.environ.get("TICKLANE_CONFIG")
    path = Path(named) if named else DEFAULT_FILE
    overrides = {
        key: value for key in _SCALARS if (value := options.get(key) or os.environ.get(f"TICKLANE_{key.upper()}"))
    }
    if not named and not path.exists():
        return parse("", overrides)
    try:
        return parse(path.read_text("utf-8-sig"), overrides)
    except UnicodeDecodeError:
        raise TicklaneError(f"{path}: the file is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except OSError as error:
        raise TicklaneError(f"{path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, TicklaneError) as error:
        raise TicklaneError(f"{path}: {error}") from None
