"""Where the daemon, its broker and its store are."""

import contextlib
import json
import ssl
from pathlib import Path
from typing import Any

from lanes.access import inbox_of
from ticklane.api import Endpoint
from ticklane.errors import TicklaneError
from ticklane.files import has_daemon, write_private
from ticklane.settings import DEFAULT_HTTP, Settings, split_nats


def _path(settings: Settings) -> Path:
    return settings.folder / "running.json"


def announce(settings: Settings, private_urls: dict[str, str], key: str) -> None:
    """Leave word for the other commands that use the same data folder."""
    # On a full disk the daemon still has to start, since it is what empties the spill.
    with contextlib.suppress(OSError):
        write_private(
            _path(settings),
            json.dumps({"http": settings.http, "settings": settings.shown(), "key": key, **private_urls}).encode(),
        )


def withdraw(settings: Settings) -> None:
    _path(settings).unlink(missing_ok=True)


def _announced(settings: Settings, key: str) -> Any:
    with contextlib.suppress(OSError):
        return json.loads(_path(settings).read_bytes()).get(key) if has_daemon(settings.folder) else None
    return None


def running_settings(settings: Settings) -> dict[str, Any] | None:
    found: dict[str, Any] | None = _announced(settings, "settings")
    return found


def server_url(settings: Settings, key: str) -> str:
    """Give the `nats` or `store` setting, or else the running daemon's private server."""
    if url := getattr(settings, key) or _announced(settings, key):
        return str(url)
    raise TicklaneError(
        f"No daemon with a private server is running on {settings.folder}. Start `ticklane run`, "
        f"or name the server with --{key} or TICKLANE_{key.upper()}."
    )


def daemon(settings: Settings) -> Endpoint:
    """Without a token in the settings, the daemon of the data folder is asked with its key."""
    url = http_url(settings)

    def key() -> str | None:
        return _announced(settings, "key") if url == _url(_announced(settings, "http") or "") else None

    return Endpoint(url, lambda: settings.token or key())


def http_url(settings: Settings) -> str:
    return _url(settings.http if settings.http != DEFAULT_HTTP else _announced(settings, "http") or DEFAULT_HTTP)


def _url(address: str) -> str:
    return f"http://{address.replace('0.0.0.0:', '127.0.0.1:').replace('[::]:', '[::1]:')}"


def nats_urls(settings: Settings) -> list[str]:
    return split_nats(server_url(settings, "nats"))


def nats_options(settings: Settings) -> dict[str, Any]:
    """Give nats-py's options for TLS and credentials."""
    options: dict[str, Any] = {"inbox_prefix": inbox_of(settings.party)} if settings.party else {}
    for key in ("nats_credentials", "nats_tls_ca", "nats_tls_cert", "nats_tls_key"):
        if (path := getattr(settings, key)) and not Path(path).is_file():
            raise TicklaneError(f"{key}: there is no file {path}")
    if settings.nats_credentials:
        is_seed = Path(settings.nats_credentials).read_bytes().startswith(b"SU")
        seed = {"nkeys_seed_str": Path(settings.nats_credentials).read_text().strip()}
        options |= seed if is_seed else {"user_credentials": settings.nats_credentials}
    if settings.nats_tls_ca or settings.nats_tls_cert:
        try:
            options["tls"] = context = ssl.create_default_context(cafile=settings.nats_tls_ca)
            if settings.nats_tls_cert:
                context.load_cert_chain(settings.nats_tls_cert, settings.nats_tls_key)
        except OSError as error:
            raise TicklaneError(f"nats_tls_ca, nats_tls_cert or nats_tls_key cannot be read: {error}") from None
    return options
