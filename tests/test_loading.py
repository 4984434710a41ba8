import gzip
import os
import random
import signal
import time

import pytest

from feeds.files.loader import Loader
from feeds.files.opening import File
from lanes.choices import Choices
from lanes.units import DAY, MINUTE, SECOND
from tests import rig
from tests.rig import sql, wait_for
from ticklane import loading, settings
from ticklane.own_intake import own_intake

T0 = 1_772_442_900 * SECOND  # 2026-03-02 09:15 UTC


def trades(numbers, *, step_ms=500, seq=False, symbol="A", start=T0, price=lambda n: 100 + n):
    rows = (f"{start // 10**6 + n * step_ms},{symbol},{price(n)},1{f',{n}' * seq}\n" for n in numbers)
    return f"time,symbol,price,size{',seq' * seq}\n" + "".join(rows)


class Bench:
    """Loads through writers in this process."""

    def __init__(self, url, folder, intake, chosen):
        self.url, self.folder, self.intake, self.settings, self.results = url, folder, intake, chosen, []

    def advance(self, *_):
        pass

    def done(self, result):
        self.results.append(result)

    def load_all(self, contents, **options):
        for name, content in contents.items():
            (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        files, self.results = [File(self.folder / name) for name in contents], []
        Loader(self.intake, loading.new_table(self.settings), Choices(source="x", **options), self).load(files)
        return [loading.summary(result) for result in sorted(self.results, key=lambda r: files.index(r.file))]

    def load(self, content, name="f.csv", **options):
        return self.load_all({name: content}, **options)[0]

    def prices(self):
        """Give the stored prices, having checked that the candles count each once."""
        prices = [price for (price,) in sql(self.url, "select price from ticklane.ticks order by time, seq, arrival")]
        [counted] = sql(self.url, """select coalesce(sum(count), 0) from ticklane.candles where "of" = 'trade'""")
        assert counted == (len([price for price in prices if price is not None]),)
        return prices


@pytest.fixture
def files(store, tmp_path):
    config = '[class.light]\nmatch = ["x:L"]\nstore = "candles"'
    options = {"store": store, "ticks_store": rig.ticks_store(store), "data": str(tmp_path / "data")}
    chosen = settings.parse(config, options | {"series_max": 1_000, "lanes": 2})
    with own_intake(chosen) as intake:
        assert intake.claim()
        yield Bench(store, tmp_path, intake, chosen)


def test_the_same_content_under_any_name_changes_nothing(files):
    text = trades(range(10))
    assert files.load_all({"a.csv": text, "b.csv": text})[0] == "10 ticks loaded"
    assert "already loaded, as the same content as" in files.load(gzip.compress(text.encode()), "c.gz")
    assert files.load(text, "a.csv") == "already loaded"
    assert files.prices() == list(range(100, 110))
    assert sql(files.url, "select state, rows, stored from ticklane.files order by path") == [
        ("finished", 10, 10),
        *[("finished", 10, 0)] * 2,
    ]


def test_a_file_that_grows_by_any_bytes_ends_as_if_loaded_once(files):
    text, dice = trades(range(40), step_ms=0, price=lambda n: 1000 + n), random.Random(5)
    for cut in [*sorted(dice.sample(range(50, len(text)), 14)), len(text)]:
        files.load(text[:cut])
    assert files.prices() == list(range(1000, 1040))
    assert sql(files.url, "select rows, stored, rejected from ticklane.files") == [(40, 40, 0)]
    assert sql(files.url, "select count(*) from ticklane.rejects") == [(0,)]


@pytest.mark.usefixtures("each_tick_store")
def test_ticks_with_the_same_seq_are_skipped(files):
    files.load(trades([*range(10), *range(15, 20)], seq=True))
    assert files.load(trades(range(5, 30), seq=True), "g.csv") == "15 ticks loaded, 10 already there"
    assert files.prices() == list(range(100, 130))


@pytest.mark.parametrize(
    "second",
    [
        trades(range(5, 15)),
        trades(range(905, 915), seq=True, start=T0 - 450 * SECOND),
        trades(range(5, 15), seq=True, start=T0 + 10**6),
    ],
    ids=["no seq", "other numbers", "other times"],
)
@pytest.mark.usefixtures("each_tick_store")
def test_an_overlap_that_seq_cannot_match_is_refused(files, second):
    summaries = files.load_all({"a.csv": trades(range(10), seq=True), "b.csv": second})
    assert "Pass --fill to load only what is not covered, or --replace" in summaries[1]
    assert files.prices() == list(range(100, 110))
    assert sql(files.url, "select state from ticklane.files order by path") == [("finished",), ("error",)]


@pytest.mark.usefixtures("each_tick_store")
def test_files_that_meet_in_one_instant_or_differ_in_kind_do_not_overlap(files):
    rows = [f"{T0 // SECOND + n // 4},{n}\n" for n in range(12)]
    parts = {"a": "".join(rows[:6]), "b": "".join(rows[6:])}
    assert files.load_all(parts, symbol="A", columns="time,price") == ["6 ticks loaded"] * 2
    assert files.load("".join(rows[1:]), symbol="A", columns="time,bid") == "11 ticks loaded"


@pytest.mark.usefixtures("each_tick_store")
def test_fill_loads_exactly_what_the_same_feed_lacks(files):
    files.load(trades([*range(10, 20), *range(23, 30), 33], price=lambda n: 5))
    assert files.load(trades(range(40), price=lambda n: 5), "g.csv", fill=True) == "22 ticks loaded, 18 already there"
    assert sql(files.url, "select count(distinct time), count(*) from ticklane.ticks") == [(40, 40)]


@pytest.mark.usefixtures("each_tick_store")
def test_fill_leaves_another_feeds_stretches_alone(files):
    files.load(trades([*range(10), *range(300, 310)], start=T0 + 10**8, price=lambda n: -1))
    files.load(trades(range(320)), "g.csv", fill=True)
    assert [price - 100 for price in files.prices() if price > 0] == [0, *range(10, 301), *range(310, 320)]


@pytest.mark.usefixtures("each_tick_store")
def test_replace_clears_only_its_own_kind_and_span(files):
    both = "".join(f"{T0 // SECOND + n},{n},1,2\n" for n in range(6))
    files.load(both, symbol="A", columns="time,price,bid,ask")
    files.load(trades([1, 2, 3], step_ms=1_000), "g.csv", replace=True)
    assert [price for price in files.prices() if price is not None] == [0, 101, 102, 103, 4, 5]
    assert sql(files.url, "select count(bid) from ticklane.ticks") == [(6,)]
    assert sql(files.url, "select * from ticklane.gaps") == []


@pytest.mark.usefixtures("each_tick_store")
def test_replace_spares_a_neighbours_edge_and_what_lies_between_stray_times(files):
    rows = [f"{T0 // SECOND + n // 4},{n}\n" for n in range(12)]
    files.load_all({"a": "".join(rows[:6]), "b": "".join(rows[6:])}, symbol="A", columns="time,price", replace=True)
    strays = "".join(f"{(T0 + days * DAY) // SECOND},-1\n" for days in (-900, 30)) + "0,-2\n"
    assert files.load(strays, symbol="A", columns="time,price", replace=True) == "2 ticks loaded, 1 rejected"
    assert files.prices() == [-1, *range(12), -1]


@pytest.mark.usefixtures("each_tick_store")
def test_replace_mends_a_wrong_zone(files):
    text = "time,price\n2026-03-02 14:45:00,1\n2026-03-02 14:45:01,x\n2026-03-02 14:46:00,2\n"
    assert files.load(text, symbol="A", tz="UTC") == "2 ticks loaded, 1 rejected"
    assert "Pass --replace" in files.load(text, symbol="A", tz="Asia/Kolkata")
    assert files.load(text, symbol="A", tz="Asia/Kolkata", replace=True) == "2 ticks loaded, 1 rejected"
    assert sql(files.url, "select time_ns from ticklane.candles order by 1") == [(T0,), (T0 + MINUTE,)]
    assert sql(files.url, "select extract(epoch from last_seen) from ticklane.series") == [(T0 // SECOND + 60,)]
    assert sql(files.url, "select position, body from ticklane.rejects") == [
        (f"{files.folder}/f.csv:3", b"2026-03-02 14:45:01,x")
    ]


def test_candles_without_ticks_are_not_doubled(files):
    files.load(trades(range(200), symbol="L", seq=True))
    assert "--fill" in files.load(trades(range(100, 400), symbol="L", seq=True), "g.csv")
    files.load(trades(range(100, 400), symbol="L", seq=True), "g.csv", fill=True)
    assert "cannot be taken back" in files.load(trades(range(200), symbol="L", seq=True), replace=True)
    assert sql(files.url, "select sum(volume) from ticklane.candles") == [(400,)]


def test_a_trade_that_the_next_days_file_repeats_counts_once(files):
    def day(number):
        return "".join(f"K,{number}{n},10,2,11,1,9,1,{(T0 + number * DAY) // 10**6 + n}\n" for n in range(3))

    files.load_all({"1": day(1), "2": day(2)}, format="kucoin-ticker")
    files.load(day(3), format="kucoin-ticker")
    assert files.prices() == [10, *[None] * 8]


@pytest.mark.usefixtures("each_tick_store")
def test_a_running_total_gives_the_volume(files):
    rows = [f"{T0 // SECOND + 20 * n},1,{1000 + 10 * n}\n" for n in range(9)]
    files.load("time,ltp,dayVolume\n" + "".join(rows[::-1]), symbol="A")
    assert sql(files.url, "select volume from ticklane.candles order by time") == [(20,), (30,), (30,)]


def load(running, name, text, *options, **more):
    (running.folder / name).write_text(text)
    return running.command("load", name, "--source=x", *options, **more)


@pytest.mark.usefixtures("each_tick_store")
def test_a_running_daemon_reads_what_is_loaded_and_sends_none_of_it_live(daemon, wire):
    running, now = daemon(), time.time_ns() // 10**6 * 10**6
    wire.subscribe("live.>")
    wire.publish({"symbol": "A", "time": now - 3 * SECOND, "price": 1, "size": 1})
    running.settle(1)

    def reads():
        candles = running.get("candles", series="x:A", interval="1w")
        recent = running.get("history", series="x:A", from_=now - 4 * SECOND)["price"]
        return running.get("last", series="x:A")["price"], sum(candles["volume"]), recent

    assert reads() == (1, 1, [1])
    assert load(running, "a.csv", trades(range(2), start=now - 2 * SECOND)).stdout == "a.csv: 2 ticks loaded\n"
    load(running, "b.csv", trades(range(5)))
    assert reads() == (101, 8, [1, 100, 101])
    assert [message["price"] for _, message in wire.received()] == [1]
    failed = load(running, "c.csv", trades(range(3), symbol="=B") + "x,y,z,1\n", check=False)
    assert failed.returncode == 1
    assert "1 × price is not a number (first on line 5)" in failed.stderr
    assert running.get("last", match="x:=*")["series"][0]["price"] == 102
    assert running.command("files").stdout.splitlines()[-1].startswith(f"x,{running.folder}/c.csv,finished,4,3,0,1,")
    (running.folder / "list.csv").write_text("symbol,description,tick_size\nA,Alpha,0.25\n")
    running.command("series", "import", "list.csv", "--source=x")
    [listed] = running.get("series", match="x:A")["series"]
    assert (listed["description"], listed["tick_size"], listed["first_seen"]) == ("Alpha", 0.25, T0)
    assert b'"minmov":25,"pricescale":100' in running.fetch("/udf/symbols?symbol=x:A")[1]


@pytest.mark.usefixtures("each_tick_store")
def test_fill_closes_a_gap_for_its_own_series_and_span(daemon, wire):
    running = daemon()
    ticks = [{"symbol": s, "time": T0 + n * SECOND // 2, "price": 100 + n, "size": 1} for n in (0, 1, 9) for s in "AB"]
    wire.publish(ticks)
    running.settle(6)
    running.sql("insert into ticklane_private.gaps values (1, %s, %s, 'crash')", [T0 + 1, T0 + 9 * SECOND])
    running.stop()
    running.start()

    def gaps(series):
        found = running.get("history", series=series, to=T0 + DAY)["gaps"]
        assert found == running.get("candles", series=series, to=T0 + DAY)["gaps"]
        return [(gap["from"] - T0, gap["to"] - T0) for gap in found]

    assert gaps("x:A") == [(1, 9 * SECOND)]
    load(running, "a.csv", trades(range(11)), "--fill")
    assert (gaps("x:A"), gaps("x:B")) == ([(5 * SECOND + 1, 9 * SECOND)], [(1, 9 * SECOND)])
    assert running.get("history", series="x:A")["price"] == list(range(100, 111))
    load(running, "b.csv", trades(range(30), symbol="B"), "--fill")
    assert running.sql("select from_ns from ticklane.gaps where reason = 'crash'") == [(T0 + 5 * SECOND + 1,)]


def test_bars_stand_in_only_where_there_are_no_ticks(daemon, wire):
    running = daemon('[class.us]\nmatch = ["x:*"]\ntimezone = "America/New_York"\nsession = "04:00-16:00 Mon-Fri"')
    wire.publish({"symbol": "A", "time": T0 + MINUTE, "price": 7, "size": 1})
    running.settle(1)
    header = "Date,Open,High,Low,Close,Volume\n"
    minutes = "".join(f"{T0 // SECOND + 60 * n},2,4,1,3,10\n" for n in range(3))
    assert (
        "2 bars loaded, 1 already there"
        in load(running, "m.csv", header + minutes, "--candles=1m", "--symbol=A").stdout
    )
    days = "2026-02-26,5,6,4,5,100\n2026-02-27,5,9,4,8,200\n2026-03-02,5,6,4,5,999\n"
    load(running, "d.csv", header + days, "--candles=1d", "--symbol=A")
    refused = load(
        running,
        "n.csv",
        header + minutes.replace(",3,10", ",4,10", 1),
        "--candles=1d",
        "--symbol=B",
        "--tz=UTC",
        check=False,
    )
    assert "not of 1d" in refused.stderr
    for _ in range(2):
        assert running.get("candles", series="x:A")["close"] == [3, 7, 3]
        daily = running.get("candles", series="x:A", interval="1d")
        assert (daily["volume"], daily["time"][0]) == ([100, 200, 21], T0 - 4 * DAY - 15 * MINUTE)
        assert running.get("candles", series="x:A", interval="1mo")["high"] == [9, 7]
        wait_for(lambda: running.sql("select count(*) from ticklane_private.unrolled") == [(0,)])
        running.stop()
        running.start()
    assert running.sql("select sum(volume) from ticklane.candles") == [(21,)]


@pytest.mark.usefixtures("each_tick_store")
def test_a_load_goes_on_through_kills_and_a_daemon_that_starts(tmp_path, store, broker, stack):
    running, count = rig.Daemon(tmp_path, nats=broker.url, store=store, config="lanes = 3"), 1_200_000
    rows = (f"{T0 // 10**6 + n},S{n % 7},{n},1\n" for n in range(count))
    (tmp_path / "big.csv").write_text("time,symbol,price,size\n" + "".join(rows))

    def stored():
        has_schema = sql(store, "select to_regclass('ticklane_private.marks')") != [(None,)]
        return has_schema and sql(store, "select coalesce(sum(stored), 0) from ticklane_private.marks")[0][0]

    loader = running.spawn("load", "--source=x", "big.csv")
    wait_for(stored, 120)
    loader.kill()
    loader.wait()
    before = stored()
    assert before < count
    running.configure("lanes = 2")
    loader = running.spawn("load", "--source=x", "big.csv")
    stack.callback(loader.kill)
    wait_for(lambda: stored() > before, 120)
    loader.send_signal(signal.SIGSTOP)
    stack.callback(running.start().kill)
    loader.send_signal(signal.SIGCONT)
    assert loader.wait(120) == 0
    assert running.process.poll() is None
    assert running.sql("select count(*), sum(price) from ticklane.ticks") == [(count, count * (count - 1) / 2)]
    assert running.sql("select sum(volume) from ticklane.candles") == [(count,)]
    assert running.sql("select state, stored from ticklane.files") == [("finished", count)]


def test_a_load_with_no_daemon_uses_the_private_store(tmp_path, broker, stack):
    running = rig.Daemon(tmp_path, nats=broker.url)
    load(running, "a.csv", trades(range(3)))
    assert running.command("sql", "select count(*) from ticks").stdout == "count\n3\n"
    (tmp_path / "drop").mkdir()
    stack.callback(lambda: running.process and running.stop())
    watcher = running.spawn("load", "--source=x", "--watch=drop", "--quiet=0s")
    stack.callback(watcher.wait)
    stack.callback(watcher.terminate)
    (tmp_path / "drop/b.csv").write_text(trades(range(3, 5)))
    running.start()
    assert wait_for(lambda: running.get("history", series="x:A")["price"][4:]) == [104]


def test_the_daemon_loads_what_a_recorder_drops(daemon, tmp_path):
    (folder := tmp_path / "drop/day").mkdir(parents=True)
    (folder / "early.csv").write_text(trades(range(3)))
    (folder / "flawed.csv").write_text(trades(range(3), symbol="F") + "x,y,z,1\n")
    (folder / "packed.gz").write_bytes((packed := gzip.compress(trades(range(99), symbol="P").encode()))[:-20])
    (folder / "notes.txt").write_text("no ticks here")
    running = daemon(f'[watch]\ndir = "{folder.parent}"\nsource = "x"\nquiet = "1s"\ndelete_after = "1s"')

    def states():
        return {os.path.basename(path): state for path, state in running.sql("select path, state from ticklane.files")}  # noqa: PTH119

    text = iter(trades(range(10_000), symbol="G"))
    with (folder / "live.csv").open("w") as live:
        wait_for(lambda: live.write(next(text)) and not live.flush() and states().get("live.csv") == "growing", 120)
        wait_for(lambda: live.write(next(text)) and not live.flush() and states().get("packed.gz") == "error", 120)
        live.writelines(text)
    (folder / "packed.gz").write_bytes(packed)
    wait_for(lambda: sorted(path.name for path in folder.iterdir()) == ["flawed.csv", "notes.txt"], 60)
    assert [name for name, state in states().items() if state != "finished"] == ["notes.txt"]
    counts = running.sql("select symbol, count(*) from ticklane.ticks group by 1 order by 1")
    assert counts == [("A", 3), ("F", 3), ("G", 10_000), ("P", 99)]
