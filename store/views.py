"""The public views. They are made anew after every migration, so a change to them needs one.

Once a party has a login they become barriers, which keeps the planner from running a reader's own functions on rows
that the reader may not see. Until then they are plain, since a barrier also rules out some good plans.
"""

from typing import Any

import psycopg

# A party's login may read these.
FOR_PARTIES = ("ticks", "candles", "bars", "series", "gaps", "rejects")

_LIKE = str.maketrans({"*": "%", "?": "_", "%": r"\%", "_": r"\_", "\\": r"\\"})
_SERIES = "ticklane_private.series"
_LOGIN = "ticklane_private.party_of(current_user)"


def like(pattern: str) -> str:
    return pattern.translate(_LIKE)


def seen_by(party: str) -> str:
    """Give the series that a party sees, as a table. `party` is an SQL expression, and null sees all."""
    return f"""(select s.*, g.is_all is not null as is_checked from {_SERIES} s, ticklane_private.grants({party}) g
        where g.is_all or s.source || ':' || s.symbol like any(g.named)
            or s.source || ':' || s.symbol like any(g.wide) and s.source <> all(g.hidden))"""


def concerns(party: str) -> str:
    """Give the condition that a gap's `source` and `symbol` touch a series that a party sees."""
    seen = f"{seen_by(party)} as seen"
    return f"""((select {party} is null) or source is null and exists (select from {seen})
        or symbol is null and source in (select seen.source from {seen})
        or (source, symbol) in (select seen.source, seen.symbol from {seen}))"""


def assigned(column: str) -> str:
    """Give the `owner` of the series `s`, or its `earlier` one. A lone daemon's series have neither."""
    keys = ("s.source || ':' || s.symbol", "s.source", "'*'")
    return (
        f"coalesce({', '.join(f'(select {column} from ticklane_private.assigned where key = {key})' for key in keys)})"
    )


# A retired series that ticks again is active.
STATUS = """(select status from ticklane_private.statuses u where (u.source, u.symbol) = (s.source, s.symbol)
    and (status = 'paused' or coalesce(s.last_ns <= since_ns, true)))"""
# A rate is saved when its series ticks, so an old one has lapsed.
RATE = "case when s.updated > now() - interval '3 minutes' then s.rate else 0 end"


def _definitions(*, confined: bool, in_clickhouse: bool) -> dict[str, str]:
    series, is_free = (seen_by(_LOGIN), f"(select {_LOGIN} is null)") if confined else (_SERIES, "true")
    owned = f"source in (select source from ticklane_private.owners where party = (select {_LOGIN}))"

    def shown(columns: str, row: str = "s.id") -> str:
        """A condition on such a column can only be tried on a checked row, so EXPLAIN counts no hidden values."""
        pairs = (column.partition(" as ") for column in columns.split("; "))
        template = f"case when s.is_checked and s.id = {row} then {{}} end as {{}}" if confined else "{} as {}"
        return ", ".join(template.format(value, name or value.partition(".")[2]) for value, _, name in pairs)

    side = "case t.buy when true then 'buy' when false then 'sell' end as side"
    values = f"t.price; t.size; {side}; t.bid; t.ask; t.bid_size; t.ask_size; t.total_volume; t.seq; t.arrival"
    seen = "ticklane_private.to_time(first_ns) as first_seen; ticklane_private.to_time(last_ns) as last_seen"
    moving = f"case when {assigned('owner')} <> {assigned('earlier')} then 'migrating' else 'active' end"
    lone = "(select name from ticklane_private.instances order by epoch desc limit 1)"
    status = f"coalesce({STATUS}, {moving}) as status"
    owner = f"case when {is_free} then coalesce({assigned('owner')}, {lone}) end as owner"
    bar = "c.open; c.high; c.low; c.close; c.volume; c.count"
    candle = """ticklane_private.to_time(c.start_ns) as time, c.start_ns as time_ns, s.source, s.symbol,
        nullif(c.point, '') as point"""
    imported = f"""{candle}, case c.kind when 0 then 'trade' else 'mid' end as "of", {shown(bar, "c.series")}"""
    imported_rows = f"from ticklane_private.bars c join {series} s on s.id = c.series"
    return {
        "ticks": f"""select t.time, ticklane_private.to_ns(t.time, t.nanos) as time_ns, s.source, s.symbol, t.point,
                {shown(values, "t.series")}
            from ticklane_private.ticks t {"" if confined else "left"} join {series} s on s.id = t.series
            {"where ticklane_private.elsewhere()" * in_clickhouse}""",
        "series": f"""select source || ':' || symbol as series, source, symbol, class, subject,
                {shown(f"{seen}; s.description; s.tick_size; {status}; {owner}; {RATE} as rate; s.metadata")}
            from {series} s""",
        # The series are joined inside each half, where a condition on them can choose the index.
        "candles": f"""select {candle}, c."of", {shown(bar, "c.series")}
            from (
                select m.series, m.point, m.start_ns, k.* from ticklane_private.minutes m cross join lateral (values
                    ('trade', trade_open, trade_high, trade_low, trade_close, coalesce(risen, sized, 0), trade_count),
                    ('mid', mid_open, mid_high, mid_low, mid_close, 0, mid_count)
                ) as k ("of", open, high, low, close, volume, count)
                where k.count > 0
            ) c join {series} s on s.id = c.series
            union all
            select {imported} {imported_rows}
            where not daily and not exists (select from ticklane_private.minutes m
                where (m.series, m.point, m.start_ns) = (c.series, c.point, c.start_ns)
                    and case c.kind when 0 then m.trade_count else m.mid_count end > 0)""",
        "bars": f"""select {imported}, case when daily then '1d' else '1m' end as "interval" {imported_rows}""",
        # "to" is rounded up, so that it stays past the last missing tick. A part of a gap is left out once it is
        # filled for every series that it concerns. A count over several series would tell a party of the others.
        "gaps": f"""select ticklane_private.to_time(from_ns) as "from", ticklane_private.to_time(to_ns + 999) as "to",
                source, symbol, reason, case when {is_free} or symbol is not null then count end as count,
                from_ns, to_ns
            from (
                select from_ns, to_ns, source, symbol, reason, count from ticklane_private.gaps g
                where not exists (select from ticklane_private.fills where gap = g.id)
                union all
                select lower(part), upper(part), source, symbol, reason,
                    case when part = int8range(from_ns, to_ns) then count end
                from (select * from ticklane_private.gaps
                    where id in (select gap from ticklane_private.fills) offset 0) g
                cross join lateral unnest(int8multirange(int8range(from_ns, to_ns)) - (
                    select range_intersect_agg(coalesce((
                        select range_agg(int8range(f.from_ns, f.to_ns)) from ticklane_private.fills f
                        where (f.series, f.gap, f.kind) = (s.id, g.id, k.kind)), '{{}}'))
                    from {series} s, (values ('trades'), ('quotes')) as k (kind)
                    where s.source = coalesce(g.source, s.source) and s.symbol = coalesce(g.symbol, s.symbol))) as part
                union all
                select first_ns, expired_ns, source, symbol, 'expired', null from {_SERIES} where first_ns < expired_ns
                union all
                select since_ns, ticklane_private.to_ns(now(), null), source, symbol, status, null
                from ticklane_private.statuses where status = 'paused'
            ) as every_gap where {concerns(_LOGIN) if confined else "true"}""",
        "rejects": f"""select ticklane_private.to_time(arrival) as time, source, reason, body, position
            from ticklane_private.rejects where {f"{is_free} or {owned}" if confined else "true"}""",
        "files": """select source, path, state, rows, stored, passed, rejected, reason, size,
            ticklane_private.to_time(updated_ns) as updated from ticklane_private.files""",
        "events": "select ticklane_private.to_time(time_ns) as time, instance, level, message "
        "from ticklane_private.events",
        "map": "select source, symbol, target from ticklane_private.symbols",
    }


def define(connection: psycopg.Connection[Any]) -> None:
    confined = bool(connection.execute("select from ticklane_private.logins limit 1").rowcount)
    [(in_clickhouse,)] = connection.execute("select in_clickhouse from ticklane_private.fleet")
    for name, query in _definitions(confined=confined, in_clickhouse=in_clickhouse).items():
        connection.execute(f"create or replace view ticklane.{name} with (security_barrier = {confined}) as {query}")
