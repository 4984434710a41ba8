"""What it takes to talk to each venue."""

import itertools
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

type Json = Any


class Venue(NamedTuple):
    """`instruments` is a path at `api`, or else a message to send, and `listed` finds each symbol's entry in that.

    `subscribe` gives the messages for at most `symbols_per_message`. With a `token` path, a POST there gives the
    address and the time between pings, and a welcome comes first. A link is silent after `silence_s` with no message.
    """

    url: str
    api: str
    instruments: str | Json
    listed: Callable[[Json], dict[str, Json] | None]
    subscribe: Callable[[list[str]], list[Json]]
    symbols_per_link: int
    symbols_per_message: int
    between_sends_s: float
    between_connects_s: float
    silence_s: float | None = None
    ping: Callable[[], Json] | None = None
    between_pings_s: float = 20
    token: str | None = None


_IDS = itertools.count(1)

VENUES = {
    # Five messages a second, pongs included; 1,024 streams; 300 connections in five minutes.
    "binance": Venue(
        url="wss://data-stream.binance.vision/stream",
        api="https://data-api.binance.vision",
        instruments="/api/v3/exchangeInfo",
        listed=lambda reply: {one["symbol"]: one for one in reply["symbols"] if one["status"] == "TRADING"},
        subscribe=lambda symbols: [
            {
                "method": "SUBSCRIBE",
                "params": [f"{symbol.lower()}@{stream}" for symbol in symbols for stream in ("trade", "bookTicker")],
                "id": next(_IDS),
            }
        ],
        symbols_per_link=500,
        symbols_per_message=50,
        between_sends_s=0.35,
        between_connects_s=1.1,
    ),
    # Eight requests a second. Its heartbeats come once a second.
    "coinbase": Venue(
        url="wss://ws-feed.exchange.coinbase.com",
        api="https://api.exchange.coinbase.com",
        instruments="/products",
        listed=lambda reply: {one["id"]: one for one in reply if one["status"] == "online"},
        subscribe=lambda symbols: [
            {"type": "subscribe", "product_ids": symbols, "channels": ["matches", "ticker", "heartbeat"]}
        ],
        symbols_per_link=100,
        symbols_per_message=100,
        between_sends_s=0.15,
        between_connects_s=0.5,
        silence_s=10,
    ),
    # About 150 connections in ten minutes bring a ban, and a minute of silence ends the link.
    "kraken": Venue(
        url="wss://ws.kraken.com/v2",
        api="",
        instruments={"method": "subscribe", "params": {"channel": "instrument"}},
        listed=lambda reply: (
            {one["symbol"]: one for one in reply["data"]["pairs"] if one.get("status", "online") != "delisted"}
            if reply.get("channel") == "instrument"
            else None
        ),
        subscribe=lambda symbols: [
            {"method": "subscribe", "params": {"channel": "trade", "symbol": symbols}},
            {"method": "subscribe", "params": {"channel": "ticker", "symbol": symbols, "event_trigger": "bbo"}},
        ],
        symbols_per_link=200,
        symbols_per_message=50,
        between_sends_s=0.1,
        between_connects_s=5,
        silence_s=45,
        ping=lambda: {"method": "ping"},
    ),
    # 100 symbols to a topic, 300 topics to a link, 100 messages in ten seconds and 30 connections a minute.
    "kucoin": Venue(
        url="",
        api="https://api.kucoin.com",
        instruments="/api/v2/symbols",
        listed=lambda reply: {one["symbol"]: one for one in reply["data"] if one["enableTrading"]},
        subscribe=lambda symbols: [
            {"id": secrets.token_hex(4), "type": "subscribe", "topic": f"{topic}:{','.join(symbols)}", "response": True}
            for topic in ("/market/match", "/spotMarket/level1")
        ],
        symbols_per_link=150,
        symbols_per_message=100,
        between_sends_s=0.12,
        between_connects_s=2.1,
        silence_s=45,
        ping=lambda: {"id": secrets.token_hex(4), "type": "ping"},
        token="/api/v1/bullet-public",
    ),
}
