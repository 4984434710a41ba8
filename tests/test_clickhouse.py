"""What is particular to ClickHouse. The tests that use `each_tick_store` hold it to the same behaviour as the other."""

import itertools
import time

import psycopg
import pytest

from lanes.units import DAY
from store import inserts, ledger, moving
from store.clickhouse import ClickHouse
from store.clickhouse_table import Client, parse, to_arrow
from store.errors import StoreAwayError, StoreRefusedError
from tests import rig
from tests.rig import sql
from tests.test_store import stored, trades


@pytest.fixture
def url(store, clickhouse):
    return rig.keep_ticks_in(clickhouse, store)


def failing(monkeypatch, owner, name, *, after):
    """Make the next call of a method fail as a lost link does, before or after it has had its effect."""
    real = getattr(owner, name)

    def fail(*arguments):
        monkeypatch.setattr(owner, name, real)
        if after:
            real(*arguments)
        raise psycopg.OperationalError("lost")

    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize("after", [False, True])
def test_a_retry_resends_the_identical_batch_which_inserts_once(url, bench, monkeypatch, after):
    running, sent = (
        bench(url),
        [tick | {"seq": n, "time": tick["time"] - n % 2 * DAY} for n, tick in enumerate(trades(50))],
    )
    running.write()
    monkeypatch.setattr(inserts, "_undo", None)
    failing(monkeypatch, Client, "insert", after=after)
    assert running.write(sent[::-1]) == {"stored": 50}
    assert stored(url) == sent[::-1]
    assert sql(url, "select sum(count), (select count(*) from ticklane_private.inserts) from ticklane.candles") == [
        (50, 0)
    ]


@pytest.mark.parametrize("after", [False, True])
def test_an_insert_that_was_never_confirmed_is_undone_and_cannot_land_later(url, bench, monkeypatch, after):
    first = bench(url)
    first.write(trades(3))
    first.receive(trades(5, 3))
    failing(monkeypatch, Client, "insert", after=after)
    with pytest.raises(StoreAwayError):
        first.writer.step()
    [(batch, [day])] = sql(url, "select batch, days from ticklane_private.inserts")
    assert len(stored(url)) == 3 + 5 * after
    bench(url).write()
    Client(parse(rig.ticks_store(url))).insert(
        to_arrow(first.engine.table, first.writer.unwritten(), batch), f"{batch} {day}"
    )
    assert stored(url) == trades(3)


def test_a_deletion_that_is_cut_short_mends_its_candles_when_run_again(url, bench, monkeypatch):
    running = bench(url)
    running.write(sent := trades(5))
    failing(monkeypatch, Client, "command", after=True)
    for _ in range(2):
        running.remove(0, sent[3]["time"], 2**62)
        running.write()
    assert running.read("candles", series="x:A", interval="1w")["high"] == [2]


def test_copy_moves_the_ticks_resumably_and_the_wrong_store_is_refused(daemon, wire, store, clickhouse, monkeypatch):
    running, target = daemon(), f"{clickhouse}/{store.rpartition('/')[2]}"
    sent = [
        {"symbol": symbol, "point": point, "time": time.time_ns() - day * DAY + n, "bid": n, "seq": n or None}
        for symbol, point, day, n in itertools.product(("A", "it's \\ é"), (None, "5Y"), (0, 1, 9), range(3))
    ]
    wire.publish(sent)
    running.settle(len(sent))
    assert "Stop every daemon" in running.command("store", "copy", f"--ticks-store={target}").stdout
    wire.publish({"symbol": "A", "price": 1})
    running.settle(len(sent) + 1)
    before, ticks = running.get("history", series="x:it's \\ é", to=4e9)["time"], stored(store)
    running.stop()
    assert "ticklane store copy" in running.command("run", f"--ticks-store={target}", check=False).stderr
    with psycopg.connect(store, autocommit=True) as connection, monkeypatch.context() as patch:
        patch.setattr(moving, "_copy_day", lambda *_: None)
        with pytest.raises(StoreRefusedError, match="Nothing was switched"):
            moving.copy(connection, Client(parse(target)), None, int, lambda: True)
    assert "Checked 37 ticks" in running.command("store", "copy", f"--ticks-store={target}").stdout
    assert "ticks are in ClickHouse" in running.command("run", check=False).stderr
    assert "ticks are in ClickHouse" in running.command("sql", "table ticks", check=False).stderr
    assert "another ClickHouse" in running.command("run", f"--ticks-store={target}2", check=False).stderr
    assert sql(store, "select count(*) from ticklane_private.ticks") == [(0,)]
    assert stored(rig.keep_ticks_in(clickhouse, store)) == ticks
    assert daemon().get("history", series="x:it's \\ é", to=4e9)["time"] == before


def test_the_view_is_read_by_its_indexes_and_an_embedded_store_works_too(url, bench, daemon, wire, tmp_path):
    bench(url).write([tick | {"symbol": f"S{n % 3}"} for n, tick in enumerate(trades(60_000))])
    plan = sql(url, "explain indexes = 1 select * from ticklane.ticks where symbol = 'S1' and time > '2020-01-01'")
    read, whole = map(int, [line for (line,) in plan if "Granules:" in line][-1].split()[-1].split("/"))
    assert read < whole
    rig.TICKS_STORES.clear()
    sql(url, "drop schema ticklane, ticklane_private cascade")
    running = daemon(**{"ticks-store": f"chdb://{tmp_path}/ticks"})
    wire.publish({"symbol": "A", "price": 1, "time": 1_700_000_000})
    running.settle(1)
    assert running.stop() == 0
    assert running.start().get("history", series="x:A")["price"] == [1]
    assert "hunter2" not in running.command("run", "--ticks-store=click://u:hunter2@h", check=False).stderr


def test_an_insert_is_in_the_ledger_even_if_its_first_note_was_lost(url, bench, monkeypatch):
    first = bench(url)
    first.write(trades(1))
    first.receive(trades(5, 1))
    for owner, name, after in ((ClickHouse, "note_ahead", False), (Client, "insert", True)):
        failing(monkeypatch, owner, name, after=after)
        with pytest.raises(StoreAwayError):
            first.writer.step()
    assert len(stored(url)) == 6
    first.close()
    (renamed := bench(url)).database.who = ledger.Identity("other", time.time_ns())
    renamed.engine.share.name = "other"
    query = "select 1 from pg_stat_activity where datname = current_database() and application_name ~ '^ticklane'"
    rig.wait_for(lambda: not sql(url, query))
    renamed.write()
    assert stored(url) == trades(1)


def test_a_writer_whose_transaction_was_ended_while_it_hung_inserts_nothing(url, bench, monkeypatch):
    running, real = bench(url), ClickHouse.note_ahead
    running.write(trades(1))
    running.receive(trades(5, 1))
    query = """select pg_terminate_backend(pid, 5000) from pg_stat_activity
        where datname = current_database() and state = 'idle in transaction'"""
    monkeypatch.setattr(ClickHouse, "note_ahead", lambda *arguments: (sql(url, query), real(*arguments)))
    with pytest.raises(StoreAwayError):
        running.writer.step()
    assert stored(url) == trades(1)


def test_a_look_up_fetches_only_the_twins(url, bench):
    running, sent = bench(url), [tick | {"seq": n} for n, tick in enumerate(trades(30_000))]
    running.write(sent)
    suspects = running.reader.ticks([sent[0], *sent[-11_000:]])[0]
    found = running.sink.session.clickhouse.fetch_near(None, running.engine.table, suspects)
    assert sorted(found["seq"]) == [0, *range(19_000, 30_000)]


def test_copy_runs_alone_notices_replaced_ticks_and_stops_a_daemon_that_was_cut_off(store, clickhouse, bench):
    running, target = bench(store), f"{clickhouse}/{store.rpartition('/')[2]}"
    running.write(trades(8))
    running.close()

    def copy(advance=int, is_alone=lambda: True):
        with psycopg.connect(store, autocommit=True) as connection:
            try:
                return moving.copy(connection, Client(parse(target)), running.engine.table.policy, advance, is_alone)
            finally:
                connection.execute("select pg_advisory_unlock_all()")

    with pytest.raises(StoreRefusedError, match="Another"):
        copy(lambda _: copy())
    sql(store, "update ticklane_private.ticks set arrival = 8 + price")
    assert not copy(is_alone=bool)
    sql(store, "update ticklane_private.ticks set arrival = arrival + 8, price = -1")
    assert copy()
    with pytest.raises(StoreRefusedError, match="ticks are in ClickHouse"), running.sink.session.use():
        pass
    assert [tick["price"] for tick in stored(rig.keep_ticks_in(clickhouse, store))] == [-1] * 8


def test_a_daemon_that_has_only_connected_does_not_keep_another_from_choosing_clickhouse(url, bench):
    with psycopg.connect(url, application_name=ledger.Identity("other", 1).application()):
        assert bench(url).write(trades(3)) == {"stored": 3}
