import asyncio
import contextlib
import json
import re
import secrets
import signal
import time
import urllib.parse
from pathlib import Path

import aiohttp
import nats
import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ticklane
from lanes.access import Access, Rules
from lanes.names import any_of
from live import http, static
from live.asking import READS
from store import access, logins, schema, views
from tests import rig
from tests.rig import sql, wait_for
from ticklane.servers import free_port

RIGHT, SIBLING, STRANGER = "acme/fx", "acme/rates", "beta/fx"
# Every name, price and reject that only RIGHT may see has one of these in it.
SECRET = re.compile(r"(?i)gold|vault|7777")
CONFIG = f'source.vault.owner = "{RIGHT}"'
ONE, NONE = "ebs:GOLD", "ebs:LEAD"
SPAN = {"from": 0, "to": 4_000_000_000}

# What each read is asked, and who is answered: "party" for whoever is routed the series, or an admin alone.
ASKED = {
    "series": [{}, {"match": "ebs:*"}, {"match": ONE}, {"search": "ol"}, {"limit": 50}],
    "last": [{"series": ONE}, {"match": "*"}, {"series": "ebs:GOLDD"}],
    "asof": [{"series": ONE, "at": SPAN["to"]}, {"match": "*", "at": SPAN["to"]}],
    "history": [{"series": ONE}, {"series": "vault:A"}],
    "candles": [{"series": ONE}, {"match": "*"}, {"series": ONE, "interval": "1s"}],
    "movers": [{}, {"match": "ebs:*"}],
    "gaps": [{}, {"series": ONE}],
    "rejects": [{}, {"source": "vault"}],
}
UDF = {
    "/udf/config": [{}],
    "/udf/search": [{"query": "o"}, {"exchange": "ebs"}],
    "/udf/symbols": [{"symbol": ONE}, {"symbol": "gold"}],
    "/udf/history": [{"symbol": ONE, "resolution": "1"} | SPAN],
}
SOCKETS = [{"series": ONE}, {"match": "*"}, {"series": ONE, "candles": "1m"}, {"match": "ebs:*", "candles": "1m"}]
NO_DATA = ["/api/whoami", "/udf/time", "/openapi.json", "/schema/tick.json", "/schema/tick.arrow"]
FOR_ADMINS = [("GET", path) for path in ("/api/status", "/api/files", "/api/fleet", "/api/load", "/metrics")]
FOR_ADMINS += [("POST", "/api/rejects/replay"), ("DELETE", "/api/history")]
FOR_ADMINS += [("POST", f"/api/fleet/{name}") for name in ("move", "drain", "balance")]
PUBLIC = ["/healthz", *static.FILES]


def prefix(party):
    return f"party.{party.replace('/', '.')}."


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def edit(store, change, *arguments):
    with psycopg.connect(store, autocommit=True) as connection:
        return change(connection, *arguments)


def new_token(running, role, rate=10_000):
    token = edit(running.store, access.create_token, role, rate, None)
    wait_for(lambda: running.fetch("/api/whoami")[0] == 401 != running.fetch("/api/whoami", bearer(token))[0])
    return token


def get(running, token, path, parameters=()):
    status, body = running.fetch(f"{path}?{urllib.parse.urlencode(parameters)}", bearer(token))
    return f"{status} {body.decode(errors='replace')}"


@contextlib.asynccontextmanager
async def socket(running, token, **parameters):
    url = f"http://{running.address}/ws?{urllib.parse.urlencode(parameters)}"
    async with aiohttp.ClientSession() as session, session.ws_connect(url, headers=bearer(token)) as link:
        yield link


async def first_messages(running, token, parameters, is_awaited):
    """A pattern that matches nothing has no candles to send."""
    try:
        async with socket(running, token, **parameters) as link:
            with contextlib.suppress(TimeoutError):
                return await link.receive_str(
                    timeout=30 if is_awaited or len(parameters) == 1 or "series" in parameters else 0.5
                )
            return ""
    except aiohttp.WSServerHandshakeError as error:
        return str(error.status)


@pytest.fixture
def filled(daemon, wire, store, tmp_path):
    running = daemon(CONFIG)
    wire.publish({"symbol": "GOLD", "price": 7777, "size": 1}, subject="ticks.ebs")
    wire.publish({"symbol": "A", "price": 7777, "size": 1}, b"7777", subject="ticks.vault")
    wire.publish({"symbol": "COMMON", "price": 1, "size": 1}, subject="ticks.pub")
    gap = {"from": time.time_ns() - 10**9, "to": time.time_ns()}
    for source, symbols in (("ebs", ["GOLD"]), ("vault", [])):
        wire.publish(gap | {"symbols": symbols}, subject=f"ticks.{source}", format="gap")
    running.settle(4)
    sql(store, "insert into ticklane_private.bars select id, 0, 7777, 7777, 7777, 7777, 1, 1, 0, 0, true, '' "
        "from ticklane_private.series where symbol = 'GOLD'")  # fmt: skip
    running.command("route", "add", RIGHT, "ebs:G*")
    edit(store, access.add_routes, SIBLING, ["pub:*", "ebs:L*"])
    # Its wildcards reach no source that another tenant owns.
    edit(store, access.add_routes, STRANGER, ["*:A", "v*", "pub:COMMON"])
    counts = "select (select count(*) from ticklane.candles), count(*), (select count(*) from ticklane.rejects)"
    wait_for(lambda: sql(store, f"{counts} from ticklane.gaps") == [(3, 2, 1)])
    return running


def test_the_table_has_every_route():
    app = http.application(
        *[type("Any", (), {"__getattr__": lambda *_: asyncio.sleep})()] * 4, origins=(), problem=str, change=None
    )
    listed = [*map("/api/{}".format, ASKED), *UDF, "/ws", *NO_DATA, *PUBLIC]
    assert {(route.method, route.resource.canonical) for route in app.router.routes()} == {
        *FOR_ADMINS,
        *(("GET", path) for path in listed),
    }
    assert {*ASKED, "whoami", "status", "files", "fleet"} == set(READS)


def test_only_the_right_party_sees_anything_on_any_transport(filled, wire, store):
    tokens = {party: new_token(filled, party) for party in (RIGHT, SIBLING, STRANGER)}
    tokens |= {"revoked": filled.command("token", "create", RIGHT).stdout.strip(), "nobody": None}
    filled.command("token", "revoke", tokens["revoked"].split("_")[1])
    admin, metrics = new_token(filled, "admin"), new_token(filled, "metrics")

    def over_http(path, **more):
        return lambda who, parameters: get(filled, tokens[who], path, parameters | more)

    def over_nats(name):
        def ask(who, parameters):
            party = who if "/" in who else "no/body"
            return wire.request(f"{prefix(party)}ticklane.{name}", parameters).decode()

        return ask

    def over_socket(who, parameters):
        return asyncio.run(first_messages(filled, tokens[who], parameters, who == RIGHT))

    walks = [(over_http(path), asked) for path, asked in UDF.items()] + [(over_socket, SOCKETS)]
    for name, asked in ASKED.items():
        ways = over_nats(name), *(over_http(f"/api/{name}", format=kind) for kind in ("json", "csv"))
        walks += [(way, asked) for way in ways]
    for ask, cases in walks:
        for parameters in cases:

            def told(who, ask=ask, parameters=parameters):
                """Give the reply, less what only repeats the question."""
                return re.sub(r'there is no [^ ]+|"id":"[^"]*"', "", ask(who, parameters))

            assert SECRET.search(told(RIGHT)), parameters
            for who in (SIBLING, STRANGER, "revoked", "nobody"):
                assert not SECRET.search(told(who)), (who, parameters)
                if ONE in parameters.values():
                    absent = {key: NONE if value == ONE else value for key, value in parameters.items()}
                    assert ask(who, parameters).replace(ONE, NONE) == ask(who, absent)

    def statuses(method, path):
        found = {who: filled.fetch(path, bearer(token), method=method)[0] for who, token in tokens.items()}
        return [*found.values(), filled.fetch(path, bearer(metrics), method=method)[0]]

    for method, path in FOR_ADMINS:
        assert statuses(method, path) == [403, 403, 403, 401, 401, 200 if path == "/metrics" else 403]
        assert filled.fetch(path, bearer(admin), method=method)[0] in (200, 400)
    for path in NO_DATA:
        assert statuses("GET", path) == [200, 200, 200, 401, 401, 403]
    for path in PUBLIC:
        assert statuses("GET", path) == [200] * 6
    for name in ("status", "files", "fleet"):
        assert "forbidden" in over_nats(name)(RIGHT, {})
    assert "GOLD" in get(filled, admin, "/api/series")
    assert "GOLD" in filled.command("series").stdout
    assert ticklane.Client(filled.address, token=tokens[STRANGER]).series()["series"].to_pylist() == ["pub:COMMON"]
    listed = filled.command("token", "list").stdout + filled.log + (filled.data / "access.json").read_text()
    assert not [token for token in tokens.values() if token and token[-20:] in listed]


def test_only_the_right_party_sees_anything_in_sql(filled, store):
    urls = {party: filled.command("access", "sql", party).stdout.strip() for party in (RIGHT, SIBLING, STRANGER)}
    names = [name for (name,) in sql(store, "select viewname from pg_views where schemaname = 'ticklane'")]
    private = """select format('%I.%I', schemaname, tablename) from pg_tables
        where schemaname = 'ticklane_private' or tablename like '\\_hyper%'"""
    closed = [name for (name,) in sql(store, private)] + [name for name in names if name not in views.FOR_PARTIES]
    assert any("_chunk" in name for name in closed)
    group = sql(store, "select name from ticklane_private.logins where party = ''")[0][0]
    for party, url in urls.items():
        with psycopg.connect(url, autocommit=True) as connection:
            heard = []
            connection.add_notice_handler(lambda notice, heard=heard: heard.append(notice.message_primary))
            connection.execute("set default_transaction_read_only = off")
            connection.execute(
                """create function pg_temp.tell(text) returns boolean language plpgsql cost 0.000001
                as $$ begin raise notice '%', $1; return true; end $$; set enable_nestloop = off"""
            )
            for role in ("none", group):
                connection.execute(f"set role {role}")
                for view in views.FOR_PARTIES:
                    column = {"ticks": "price", "candles": "open", "bars": "open"}.get(view, "source")
                    rows = connection.execute(f"select v::text from {view} v where pg_temp.tell({column}::text)")
                    assert bool(SECRET.search(f"{rows.fetchall()} {heard}")) == (party == RIGHT), (party, view)
                    heard.clear()
            for statement in (*map("table {}".format, closed), "delete from rejects", "set role ticklane"):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    connection.execute(statement)
    for view, column in (("ticks", "price"), ("candles", "close"), ("bars", "high")):
        query = f"explain (analyze, timing off, summary off) select * from {view} where symbol = 'GOLD' and {column} > "
        above, below = (str(sql(urls[STRANGER], query + bound)).replace(bound, "") for bound in ("7770", "7780"))
        assert above == below
    assert sql(urls[STRANGER], "select symbol from ticks") == [("COMMON",)]
    assert sql(store, "select count(*) from ticklane.ticks") == [(3,)]
    with psycopg.connect(urls[RIGHT], autocommit=True) as connection:
        filled.command("route", "remove", RIGHT, "ebs:G*")
        assert connection.execute("select source from ticks").fetchall() == [("vault",)]
        filled.command("access", "sql", RIGHT, "--revoke")
        with contextlib.suppress(psycopg.errors.InsufficientPrivilege, psycopg.errors.UndefinedObject):
            assert not connection.execute("table ticklane.ticks").fetchall()
    with pytest.raises(psycopg.OperationalError):
        sql(urls[RIGHT], "select")


def test_routes_and_revocations_reach_open_sockets_and_live_subjects(daemon, wire, store):
    running = daemon('class.default.interval = "0s"')
    token, prices = new_token(running, RIGHT), iter(range(10**6))
    wire.subscribe("party.>")

    async def hears(link, symbol):
        """Tell whether a tick gets through before the one that follows it, on the socket and on NATS alike."""
        wire.publish({"symbol": symbol, "price": (price := next(prices))})
        await asyncio.sleep(0.05)
        wire.publish({"symbol": "MARK", "price": price})
        seen = set()
        while ("x:MARK", price) not in seen:
            data = (await link.receive_json(timeout=30))["data"]
            seen |= {(one["series"], one.get("price")) for one in (data if isinstance(data, list) else [data])}
        on_nats = (f"party.acme.fx.live.default.x.{symbol}", price)
        return (f"x:{symbol}", price) in seen, on_nats in [(to, body["price"]) for to, body in wire.received()]

    async def change(link, how, pattern):
        edit(store, how, RIGHT, [pattern])
        while (await link.receive_json(timeout=30))["type"] != "snapshot":
            pass

    async def follow():
        async with socket(running, token, match="*") as link:
            assert (await link.receive_json())["data"] == []
            await change(link, access.add_routes, "x:MARK")
            assert await hears(link, "A") == (False, False)
            await change(link, access.add_routes, "x:?")
            assert await hears(link, "A") == await hears(link, "B") == (True, True)
            await change(link, access.remove_routes, "x:?")
            assert await hears(link, "A") == await hears(link, "C") == (False, False)
            edit(store, access.revoke_token, token.split("_")[1])
            assert (await link.receive(30)).data == 1008

    asyncio.run(follow())
    assert running.fetch("/api/series")[0] == 401
    running.command("token", "purge")
    wait_for(lambda: running.fetch("/api/series")[0] == 200)


def test_the_printed_permissions_confine_a_user_and_replies_go_only_to_its_inbox(daemon, store, tmp_path, stack):
    first = daemon(CONFIG)
    first.command("route", "add", RIGHT, "ebs:*")
    permissions = first.command("access", "nats", RIGHT, "--durable").stdout
    first.stop()
    users = f"{{user: own, password: own-secret}}, {{user: fx, password: fx, permissions: {permissions}}}"
    stack.callback((broker := rig.start_nats(tmp_path / "closed", f"authorization {{users: [{users}]}}")).stop)
    running = daemon(CONFIG, nats=broker.url.replace("//", "//own:own-secret@"))
    assert "own-secret" not in Path(f"/proc/{running.process.pid}/cmdline").read_text() + running.log
    assert store.split(":")[2].partition("@")[0] not in Path(f"/proc/{running.process.pid}/cmdline").read_text()

    async def use():
        refused, everything = [], []

        async def note(error):
            refused.append(str(error))

        async def keep(message):
            everything.append(message.subject)

        own = await nats.connect(broker.url, user="own", password="own-secret")
        await own.subscribe(">", cb=keep)
        await own.flush()
        fx = await nats.connect(broker.url, user="fx", password="fx", inbox_prefix="party.acme.fx.inbox", error_cb=note)
        live = await fx.subscribe("party.acme.fx.live.>")
        await fx.jetstream().publish("durable.vault", b'{"symbol": "A", "price": 1}')
        assert (await live.next_msg(30)).subject == "party.acme.fx.live.default.vault.A"
        forbidden = ["live.>", "_INBOX.>", "party.beta.fx.live.>", "party.*.*.inbox.>", "ticks.>"]
        for subject in forbidden:
            await fx.subscribe(subject)
        for subject in (closed := ["ticks.ebs", "ticklane.last", "party.beta.fx.ticklane.last", "$JS.API.INFO"]):
            await fx.publish(subject, b"{}")
        targets = ["ticks.ebs", "live.default.x.A", "party.beta.fx.inbox.a", "party.acme.fx.live.x", "durable.ebs"]
        for target in targets:
            await fx.publish("party.acme.fx.ticklane.whoami", reply=target)
            await own.publish("ticklane.whoami", reply=target)
        for client, subject in ((own, "ticklane.series"), (fx, "party.acme.fx.ticklane.series")):
            reply = json.loads((await client.request(subject, timeout=30)).data)
        assert reply["series"][0]["subject"] == "party.acme.fx.live.default.vault.A"
        await own.flush()
        assert len(refused) == len(forbidden) + len(closed)
        assert not set(everything) & {*targets, *closed}
        await asyncio.gather(fx.close(), own.close())

    asyncio.run(use())


def test_tokens_are_limited_and_work_while_the_store_is_away_and_only_they_open_another_address(daemon, store, proxy):
    link, port = proxy(store), free_port()
    running = daemon(f'origins = ["https://charts.example"]\n{CONFIG}', store=link.url)
    slow, admin = new_token(running, RIGHT, rate=1), new_token(running, "admin")
    assert {running.fetch("/api/whoami", bearer(slow))[0] for _ in range(30)} >= {429}
    assert ticklane.Client(running.address, token=slow).series().num_rows == 0

    async def preflight():
        async with aiohttp.ClientSession(f"http://{running.address}") as session:
            for _ in range(30):
                if (limited := await session.get("/api/whoami", headers=bearer(slow))).status == 429:
                    break
            allowed = await session.options("/api/last", headers={"Origin": "https://charts.example"})
            other = await session.options("/api/last", headers={"Origin": "https://other.example"})
            return limited.headers["Retry-After"], allowed.headers["Access-Control-Allow-Headers"], other.status

    assert asyncio.run(preflight()) == ("1", "Authorization", 403)
    running.stop()
    link.cut()
    running.configure("")
    running.start()
    assert [running.fetch("/api/status", bearer(token))[0] for token in (admin, None, admin + "0")] == [200, 401, 401]
    link.mend()
    running.process.send_signal(signal.SIGHUP)
    assert f"{RIGHT},vault:*,owner" in running.command("route").stdout
    running.stop()
    sql(store, "delete from ticklane_private.tokens")
    other = daemon(folder="b", http=f"0.0.0.0:{port}", wait=False)
    other.address = f"127.0.0.1:{port}"
    wait_for(other.is_healthy, 100)
    assert other.fetch("/api/series")[0] == 401
    assert json.loads(other.command("status", "--json").stdout)["ticks"]["received"] == 0


def test_the_least_privileges_are_enough(daemon, wire, store, postgres):
    role, database = f"plain_{secrets.token_hex(4)}", store.rpartition("/")[2]
    sql(store, f"create role {role} login password 'p'; grant connect, create on database {database} to {role}")
    sql(store, "create extension timescaledb")
    running = daemon('class.default.keep_ticks = "2d"', store=re.sub(r"//.*@", f"//{role}:p@", store))
    wire.publish({"symbol": "A", "price": 1, "seq": 1}, {"symbol": "A", "price": 1, "seq": 0, "time": 10**9})
    assert running.settle(2) == {"stored": 2}
    running.process.send_signal(signal.SIGHUP)
    wait_for(lambda: running.sql("select count(*) from timescaledb_information.chunks") == [(1,)])
    running.command("route", "add", RIGHT, "*")
    assert "CREATEROLE" in running.command("access", "sql", RIGHT, check=False).stderr
    sql(store, f"alter role {role} createrole")
    assert sql(running.command("access", "sql", RIGHT).stdout.strip(), "select price from ticks") == [(1,)]
    assert running.sql("select price from ticklane.ticks") == [(1,)]


_NAMES = st.sampled_from(["a", "ab", "b_", "b-"])
_PARTIES = st.sampled_from([RIGHT, SIBLING, STRANGER])
_SERIES = [f"{source}:{symbol}" for source in ("a", "ab", "b_", "b-") for symbol in ("a", "a:b", "%", "\\", "_b", "é")]


def test_memory_sql_and_a_plain_reading_agree_on_who_sees_what(store):
    with psycopg.connect(store, autocommit=True) as connection:
        schema.migrate(connection)
        for number, series in enumerate(_SERIES):
            query = "insert into ticklane_private.series values (%s, %s, %s, '', '')"
            connection.execute(query, [number, *series.split(":", 1)])
        assert logins.create(connection, RIGHT)[0].startswith("ticklane_acme_fx")
        pieces = st.lists(
            st.sampled_from(["a", "b", "_", ":", "a:", "b_:", "*", "?", "%", "\\"]), min_size=1, max_size=4
        )

        @given(st.dictionaries(_PARTIES, st.lists(pieces.map("".join), max_size=4)), st.dictionaries(_NAMES, _PARTIES))
        def check(routes, owners):
            connection.execute("delete from ticklane_private.routes; delete from ticklane_private.owners")
            access.save_owners(connection, owners)
            for party, patterns in routes.items():
                access.add_routes(connection, party, patterns)
            rules = Access(Rules(routes, owners))
            for party in (RIGHT, SIBLING, STRANGER):
                expected = set()
                for series in _SERIES:
                    owner = owners.get(source := series.partition(":")[0], party)
                    usable = [p for p in routes.get(party, ()) if owner[:4] == party[:4] or p.startswith(f"{source}:")]
                    if owners.get(source) == party or any_of(usable).fullmatch(series):
                        expected.add(series)
                assert {series for series in _SERIES if rules.sees(party, series)} == expected
                assert {series for series in _SERIES if party in rules.audience(series)} == expected
                query = f"select source || ':' || symbol from {views.seen_by('%s::text')} s"
                assert {series for (series,) in connection.execute(query, [party])} == expected

        check()
