"""Commands on a history, and on one five times as long. Usage: python -m bench.growth"""

import time

from bench import files
from bench.stage import stage

ROWS, TIMES = 400_000, 5
ONE = "bench:SYM0-USDT"


def seconds(rows, series):
    path, middle = files.big_file(rows, series, 5), files.START_MS + rows * 5 // 2
    load = ["load", path, "--source=bench", "--format=kucoin-ticker"]
    (shorter := path.with_suffix(".cut.csv")).write_bytes(path.read_bytes().partition(b"\n")[2])
    commands = {
        "load": load,
        "the same file again": load,
        "an overlapping file": [*load[:1], shorter, *load[2:]],
        "load --replace": [*load, "--replace"],
        "export": ["export", "bench:*", path.with_suffix(".parquet")],
        "a page of history": ["history", ONE, f"--from={middle}", "--limit=1000"],
        "asof": ["asof", ONE, f"--at={middle}"],
        "candles of seconds": ["candles", ONE, "--interval=1s", "--limit=500"],
        "replay": ["replay", "bench:*", "--into=copy", "--speed=max", "--durable"],
        "delete": ["delete", ONE, f"--from={files.START_MS}", f"--to={middle}", "--yes"],
    }
    with stage() as servers:
        daemon, found = servers.daemon(), {}
        for title, command in commands.items():
            daemon.sql("analyze")
            started = time.monotonic()
            daemon.command(*command)
            daemon.settle(0, 300)
            found[title] = time.monotonic() - started
        return found


if __name__ == "__main__":
    for series in (1, 100):
        print(f"\n{series} series; seconds for {ROWS:,} ticks, and for {ROWS * TIMES:,}", flush=True)
        short, long = seconds(ROWS, series), seconds(ROWS * TIMES, series)
        for title in short:
            print(f"{title:22}{short[title]:7.2f}{long[title]:7.2f}{long[title] / short[title]:6.1f}x", flush=True)
