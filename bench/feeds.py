"""Venue messages, FIX and floods of garbage. Usage: python -m bench.feeds [TRIAL…]"""

import contextlib
import threading
import time

import numpy as np
import simplefix

from bench.compare import TABLE, TICKS, medians, own_rate
from bench.soak import injecting, p99_ms
from bench.stage import PATIENT_BROKER, run, show, stage
from tests import rig
from tests.support import Reader, frame, slices

TRADE = (
    b'{"stream":"sym%dusdt@trade","data":{"e":"trade","E":%d,"s":"SYM%dUSDT","t":%d,"p":"%.8f","q":"0.02000000",'
    b'"T":%d,"m":true,"M":true}}'
)
QUOTE = (
    b'{"stream":"sym%dusdt@bookTicker","data":{"u":%d,"s":"SYM%dUSDT","b":"%.8f","B":"3.78826000","a":"%.8f",'
    b'"A":"1.54698000"}}'
)
GARBAGE_PER_S = 100_000


def binance_rate():
    """One message in five is a trade, as on the venue."""
    with stage(PATIENT_BROKER) as servers:
        servers.daemon()
        dice, start_ms, frames = np.random.default_rng(1), time.time_ns() // 10**6 + 6_000, []
        for n, (s, price) in enumerate(
            zip(dice.integers(0, 1_000, TICKS).tolist(), dice.uniform(1, 99, TICKS).tolist(), strict=True)
        ):
            ms = start_ms + n * 1_000 // TICKS
            message = QUOTE % (s, n, s, price, price + 1) if n % 5 else TRADE % (s, ms, s, n, price, ms)
            frames.append(rig.pub("ticks.binance", message, "binance"))
        data = b"".join(frames)
        time.sleep(max(start_ms / 1e3 - time.time(), 0))
        return servers.burst_rate(data, TABLE, TICKS)


def binance():
    """A burst of 2M Binance messages over 1,000 series, beside plain JSON"""
    own, plain = medians({"Binance": binance_rate, "plain": own_rate})
    show("ratio", f"{own / plain:.0%}")


def fix():
    """Decoding incremental refreshes of four entries, beside simplefix parsing them"""
    entries = "".join(
        f"279={n % 2}|55=S%d|269={2 * (n < 1) + (n == 3)}|270=%d.25|271=3|273=09:15:00.125|1023=1|" for n in range(4)
    )
    messages = [
        f"8=FIX.4.4|9=0|35=X|34={n}|52=20260302-09:15:00.125|268=4|{entries % ((n % 500, n % 97) * 4)}10=000|".replace(
            "|", "\x01"
        ).encode()
        for n in range(20_000)
    ]
    decoder, frames = Reader().decoder, b"".join(frame(message, format="fix") for message in messages)

    def own():
        started = time.perf_counter()
        assert sum(len(decoded.ticks) for decoded in slices(decoder, frames)) > len(messages)
        return len(messages) / (time.perf_counter() - started)

    def peer():
        started, parser = time.perf_counter(), simplefix.FixParser()
        for message in messages:
            parser.append_buffer(message)
            parser.get_message()
        return len(messages) / (time.perf_counter() - started)

    own()
    ours, theirs = medians({"ticklane, messages": own, "simplefix, messages": peer})
    show("ratio", f"{ours / theirs:.0f}x")


def garbage():
    """30,000 ticks/s, with 100,000 unreadable messages a second on another source from the 10th second to the 20th"""
    for interval in ("100ms", "0s"):
        with stage() as servers, contextlib.closing(rig.Wire(servers.broker.url)) as wire:
            daemon, junk = servers.daemon(f'class.default.interval = "{interval}"'), rig.pub("ticks.junk", b"<" * 100)

            def flood(junk=junk * (GARBAGE_PER_S // 100)):
                started = time.monotonic()
                for step in range(1_000):
                    time.sleep(max(started + step / 100 - time.monotonic(), 0))
                    wire.send(junk)

            with injecting(servers, seconds=20) as (injector, _, wait_until):
                wait_until(10)
                (flooding := threading.Thread(target=flood)).start()
                flooding.join()
            ages = f"{p99_ms(injector, 1, 10)} ms before, {p99_ms(injector, 10, 20)} ms during"
            kept = rig.sql(servers.postgres.url, "select count(*) from ticklane.rejects")[0][0]
            show(f"interval {interval}: live age p99", f"{ages}; {kept:,} of {daemon.counts()['rejected']:,} kept")


if __name__ == "__main__":
    run([binance, fix, garbage])
