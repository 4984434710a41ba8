"""What tenants cost. Usage: python -m bench.access [TRIAL…]"""

import statistics
import time

import numpy as np
import psycopg

from bench.compare import TABLE, TICKS, medians, own_rate
from bench.stage import PATIENT_BROKER, burst, run, show, stage
from store import access, logins, schema

PARTIES = [f"firm{number // 10}/desk{number % 10}" for number in range(1_000)]
READ = "select * from ticklane.ticks where source = 'race' and symbol = %s and time >= now() - interval '1 hour'"


def route(url):
    """Give each of 1,000 series five routes, half of them by pattern."""
    with psycopg.connect(url, autocommit=True) as connection:
        schema.migrate(connection)
        for number, party in enumerate(PARTIES):
            symbols = ((number + 200 * step + step) % 1_000 for step in range(5))
            access.add_routes(connection, party, [f"race:S{symbol:07}{'*' * (symbol % 2)}" for symbol in symbols])
            access.create_token(connection, party, 100, None)


def rate():
    """The burst of 2M JSON messages, with 100 tenants, 1,000 parties and five routes for each series, and without"""

    def routed():
        with stage(PATIENT_BROKER) as servers:
            route(servers.postgres.url)
            servers.daemon()
            return servers.burst_rate(burst(TICKS), TABLE, TICKS)

    with_them, without = medians({"with tenants": routed, "without": own_rate})
    show("ratio", f"{with_them / without:.0%}")


def sql():
    """An indexed read of about 2,500 ticks through the view, with a login for each party"""
    with stage(PATIENT_BROKER) as servers:
        route(url := servers.postgres.url)
        servers.daemon()
        servers.burst_rate(burst(2_500_000), TABLE, 2_500_000)

        def times_ms(*connections):
            found = np.zeros((300, len(connections)))
            for turn, at in np.ndindex(found.shape):
                started = time.perf_counter()
                assert len(connections[at].execute(READ, ["S0000000"]).fetchall()) > 2_300
                found[turn, at] = 1_000 * (time.perf_counter() - started)
            return [statistics.median(column) for column in found.T]

        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as owner:
            owner.execute("analyze")
            [plain] = times_ms(owner)
            name, password = [logins.create(owner, party) for party in PARTIES[::-1]][-1]
            with psycopg.connect(url, user=name, password=password, autocommit=True, prepare_threshold=None) as party:
                own, theirs = times_ms(owner, party)
        show("the owner before any login, the owner, a party", f"{plain:.2f}, {own:.2f}, {theirs:.2f} ms")
        show("ratios", f"{theirs / own:.2f}x the owner's, {theirs / plain:.2f}x the owner's before any login")


if __name__ == "__main__":
    run([rate, sql])
