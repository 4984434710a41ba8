"""The venues' messages, as rules. Trades come from their own channel alone, so that a ticker never repeats one."""

from lanes.rules import Rule

_MAKER_IS_BUYER = {"true": "sell", "false": "buy"}
_MAKERS_SIDE = {"buy": "sell", "sell": "buy"}


def _under(prefix: str, **paths: str) -> dict[str, str]:
    return {field: prefix + path for field, path in paths.items()}


def _passed(path: str, values: str = "*") -> list[Rule]:
    return [Rule(where={path: value}) for value in values.split()]


def _binance(at: str) -> list[Rule]:
    trade = _under(at, symbol="s", time="T", price="p", size="q", side="m")
    quote = _under(at, symbol="s", bid="b", bid_size="B", ask="a", ask_size="A")
    return [
        Rule(where={f"{at}e": "trade"}, fields=trade | _under(at, seq="t"), sides=_MAKER_IS_BUYER),
        Rule(where={f"{at}e": "aggTrade"}, fields=trade | _under(at, seq="a"), sides=_MAKER_IS_BUYER),
        Rule(where={f"{at}e": "bookTicker"}, fields=quote | _under(at, time="T")),
        *_passed(f"{at}e"),
        Rule(where={f"{at}u": "*", f"{at}B": "*"}, fields=quote),
        *_passed(f"{at}lastUpdateId"),
    ]


_COINBASE_MATCH = _under("", symbol="product_id", time="time", price="price", size="size", side="side", seq="trade_id")
_COINBASE_QUOTE = _under("best_", bid="bid", bid_size="bid_size", ask="ask", ask_size="ask_size") | {
    "symbol": "product_id"
}
_KRAKEN_QUOTE = _under("data[].", symbol="symbol", bid="bid", bid_size="bid_qty", ask="ask", ask_size="ask_qty")
_KUCOIN_QUOTE = _under(
    "data.", bid="bestBid", bid_size="bestBidSize", ask="bestAsk", ask_size="bestAskSize", seq="sequence"
)

# A message that no rule takes, such as a venue's error, becomes a reject.
RULES = {
    "binance": [*_binance("data."), *_binance(""), Rule(where={"id": "*", "code": "", "error": ""})],
    "coinbase": [
        Rule(where={"type": "match"}, fields=_COINBASE_MATCH, sides=_MAKERS_SIDE),
        Rule(where={"type": "last_match"}, fields=_COINBASE_MATCH, sides=_MAKERS_SIDE),
        Rule(where={"type": "ticker", "time": "*"}, fields=_COINBASE_QUOTE | {"time": "time"}),
        *_passed(
            "type", "ticker heartbeat subscriptions status snapshot l2update received open done change activate auction"
        ),
    ],
    "kraken": [
        Rule(
            where={"channel": "trade"},
            fields=_under(
                "data[].", symbol="symbol", time="timestamp", price="price", size="qty", side="side", seq="trade_id"
            ),
        ),
        Rule(where={"channel": "ticker", "data[].timestamp": "*"}, fields=_KRAKEN_QUOTE | {"time": "data[].timestamp"}),
        Rule(where={"channel": "ticker"}, fields=_KRAKEN_QUOTE),
        *_passed("channel"),
        Rule(where={"method": "*", "error": ""}),
    ],
    "kucoin": [
        Rule(
            where={"topic": "/market/match:*"},
            fields=_under(
                "data.", symbol="symbol", time="time", price="price", size="size", side="side", seq="sequence"
            ),
        ),
        *(
            Rule(
                where={"topic": f"/market/ticker:{topic}", f"data.{time}": "*"},
                fields=_KUCOIN_QUOTE | {"symbol": symbol, "time": f"data.{time}"},
                symbol_after=":",
            )
            for topic, symbol in (("all", "subject"), ("*", "topic"))
            for time in ("time", "Time")
        ),
        Rule(
            where={"topic": "/spotMarket/level1:*"},
            fields={"symbol": "topic"}
            | _under("data.", time="timestamp", bid="bids.0", bid_size="bids.1", ask="asks.0", ask_size="asks.1"),
            symbol_after=":",
        ),
        *_passed("type", "message welcome ack pong"),
    ],
}

# These number each instrument's trades one by one, so a number that is skipped is a trade that is missing.
CONTIGUOUS = ("coinbase", "kraken")
