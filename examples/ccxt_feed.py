"""Feeds any venue that ccxt streams to ticklane. Usage: python ccxt_feed.py okx BTC/USDT ETH/USDT

ccxt pins versions of uvloop and orjson, so give this an environment of its own, and install ccxt there last.
"""

import asyncio
import sys

import ccxt.pro

import ticklane


async def trades(exchange, publisher, symbol):
    while True:
        for trade in await exchange.watch_trades(symbol):
            seq = int(trade["id"]) if str(trade["id"]).isdigit() and len(trade["id"]) < 19 else None
            publisher.send(
                symbol, time=trade["timestamp"], price=trade["price"], size=trade["amount"], side=trade["side"], seq=seq
            )


async def quotes(exchange, publisher, symbol):
    while True:
        ticker = await exchange.watch_ticker(symbol)
        if ticker["bid"] is not None or ticker["ask"] is not None:
            sizes = {"bid_size": ticker["bidVolume"], "ask_size": ticker["askVolume"]}
            publisher.send(symbol, time=ticker["timestamp"], bid=ticker["bid"], ask=ticker["ask"], **sizes)


async def main(venue, *symbols):
    async with getattr(ccxt.pro, venue)() as exchange:
        with ticklane.Publisher(venue) as publisher:
            await asyncio.gather(*(watch(exchange, publisher, s) for s in symbols for watch in (trades, quotes)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
