"""The web page in Chromium. Usage: python -m bench.page [TRIAL…]"""

import contextlib
import json
import statistics
import time

import numpy as np

from bench.soak import injecting
from bench.stage import PATIENT_BROKER, burst, run, show, stage
from lanes.units import MINUTE, SECOND
from tests import browser, rig
from ticklane import Publisher

# From the change of address to the second frame after the bars are set, by when the first has been painted.
CHOOSE = """async (hash) => {
    const [started, old] = [performance.now(), document.querySelector(".plot")];
    const frame = () => new Promise(requestAnimationFrame);
    location.hash = hash;
    const isDrawn = (plot) => plot !== old && Number(plot?.dataset.bars);
    while (!isDrawn(document.querySelector(".plot"))) await frame();
    await frame();
    return performance.now() - started;
}"""


def spread(times_ms):
    return f"median {statistics.median(times_ms):.0f} ms, worst {max(times_ms):.0f} ms"


def paint():
    """Choosing charts that were never opened, with a day of minutes each, among 100,000 series and 30,000 ticks/s"""
    with stage(PATIENT_BROKER) as servers, browser.new_page() as page:
        daemon, times_ns = servers.daemon(), time.time_ns() - np.arange(1, 4_320) * MINUTE // 3
        with Publisher("past", servers.broker.url) as publisher:
            for number in range(31):
                prices = 100 + np.random.default_rng(number).normal(0, 0.1, len(times_ns)).cumsum().round(2)
                publisher.send_columns({"time": times_ns, "price": prices, "size": prices}, symbol=f"S{number}")
        with contextlib.closing(rig.Wire(servers.broker.url)) as wire:
            wire.send(burst(1_000_000, series=100_000))
        daemon.settle(1_000_000 + 31 * len(times_ns))
        daemon.stop()
        daemon.start()
        with injecting(servers, seconds=35, unwatched=True) as (_, _, wait_until):
            page.goto(f"http://{daemon.address}/#series=past:S30")
            wait_until(8)
            for first, interval in enumerate(("1m", "1h", "tick")):
                hashes = (f"#series=past:S{number}&interval={interval}" for number in range(first, 30, 3))
                show(
                    f"first paint, {interval}",
                    spread([time.sleep(0.3) or page.evaluate(CHOOSE, one) for one in hashes]),
                )
            times_ms = []
            for text in ("s", "77", "12345", "past", "nothing"):
                started = time.monotonic()
                daemon.get("series", search=text, limit=12)
                times_ms.append(1_000 * (time.monotonic() - started))
            show("a search", spread(times_ms))


def memory():
    """An hour of updates (ten ticks and four candles a second), pushed through the page's socket at full speed"""
    for interval in ("1s", "tick"):
        with stage() as servers, browser.new_page() as page:
            show(f"heap in MB and nodes every ten minutes, {interval}", hour(servers, page, interval))


def hour(servers, page, interval):
    daemon, links, asked = servers.daemon(), [], {}
    with Publisher("x", servers.broker.url) as publisher:
        publisher.send("A", price=100, size=1)
    daemon.settle(1)

    def attach(link):
        links.append(link)
        server = link.connect_to_server()
        link.on_message(lambda text: asked.update({json.loads(text)["id"]: json.loads(text)}) or server.send(text))

    page.route_web_socket("**/ws", attach)
    page.goto(f"http://{daemon.address}/#series=x:A&interval={interval}")
    page.wait_for_timeout(3_000)
    tools, start_ns, found = page.context.new_cdp_session(page), time.time_ns() // SECOND * SECOND + 5 * SECOND, []
    for step in range(36_001):
        time_ns, price = start_ns + step * SECOND // 10, round(100 + np.sin(step / 500), 2)
        for name, subscription in asked.items():
            if "candles" in subscription and step % 5 in (0, 2):
                data = {key: [price] for key in ("open", "high", "low", "close", "volume")} | {
                    "time": [time_ns // SECOND * SECOND]
                }
                links[-1].send(json.dumps({"type": "candles", "id": name, "data": data}))
            elif (
                "series" in subscription
                and "candles" not in subscription
                and ("interval" not in subscription or step % 5 == 0)
            ):
                data = {"series": "x:A", "time": time_ns, "trade_time": time_ns, "price": price}
                links[-1].send(json.dumps({"type": "tick", "id": name, "data": data}))
        if step % 6_000 == 0:
            page.wait_for_timeout(500)
            tools.send("HeapProfiler.collectGarbage")
            heap_mb = tools.send("Runtime.getHeapUsage")["usedSize"] / 2**20
            found.append(f"{heap_mb:.1f}/{tools.send('Memory.getDOMCounters')['nodes']}")
    return f"{' '.join(found)}; {page.locator('.plot').get_attribute('data-bars')} bars are held"


if __name__ == "__main__":
    run([paint, memory])
