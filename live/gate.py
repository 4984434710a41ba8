"""Who is asking over HTTP, and whether they may."""

import math
import secrets
import time
from collections.abc import Callable
from typing import Literal

from aiohttp import web

from lanes.access import ADMIN, METRICS, Access, Token, digest_of
from live.asking import ReadError, needs_admin

type Need = Literal["nothing", "reader", "metrics", "admin"]

# A browser cannot give a WebSocket a header, so the token may come as a subprotocol, beside this one.
PROTOCOL = "ticklane"
_BEARER_PROTOCOL = "bearer."
# A token that has been idle may spend this many seconds of its rate at once.
_BURST_S = 2


class TooFastError(ReadError):
    def __init__(self, rate: int, wait_s: float) -> None:
        super().__init__(429, "rate_limited", f"This token may make {rate:,} requests a second.")
        self.retry_s = math.ceil(wait_s)


def presented(request: web.Request) -> bytes:
    """Give the digest of a request's token."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",")]
    found = [name.removeprefix(_BEARER_PROTOCOL) for name in offered if name.startswith(_BEARER_PROTOCOL)]
    return digest_of(token.strip() if scheme.lower() == "bearer" else "".join(found[:1]))


def party_of(token: Token | None) -> str | None:
    return token.role if token and token.role not in (ADMIN, METRICS) else None


class Gate:
    """Owned by the main thread's event loop. The `key`, which lies in the data folder, is an admin's token."""

    def __init__(self, access: Callable[[], Access], key: str, *, is_private: bool) -> None:
        self._access, self._is_private = access, is_private
        self._key = Token(digest_of(key), ADMIN, 0, is_revoked=False)
        self._spent_until: dict[bytes, float] = {}

    @property
    def is_open(self) -> bool:
        """Revoked tokens count, so that revoking the last one lets nobody in."""
        return self._is_private and not self._access().tokens

    def identify(self, digest: bytes) -> Token | None:
        """Give the token, or None while none is needed."""
        token = self._key if secrets.compare_digest(digest, self._key.digest) else self._access().tokens.get(digest)
        # A token that cannot be checked yet may be a party's.
        is_unchecked = self._access().rules is None and digest != digest_of("")
        if (token is None or token.is_revoked) and (is_unchecked or not self.is_open):
            message = "This needs a valid token, sent as `Authorization: Bearer`. `ticklane token create` makes one."
            raise ReadError(401, "unauthorized", message)
        return token

    def admit(self, request: web.Request, need: Need) -> Token | None:
        if need == "nothing" or not (token := self.identify(presented(request))):
            return None
        if wait_s := self.spend(token):
            raise TooFastError(token.rate, wait_s)
        if token.role == METRICS and need != "metrics":
            raise ReadError(403, "forbidden", "This token is only for /metrics.")
        if party_of(token) and need != "reader":
            raise needs_admin()
        return token

    def spend(self, token: Token | None) -> float:
        """Count a request, or else give the seconds until it may be made."""
        if not token or not token.rate:
            return 0
        now = time.monotonic()
        until = max(self._spent_until.get(token.digest, -math.inf), now - _BURST_S) + 1 / token.rate
        if until <= now:
            self._spent_until[token.digest] = until
        return max(until - now, 0)
