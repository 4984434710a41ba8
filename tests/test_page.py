import re
import signal
import time
import urllib.parse

import pytest
from playwright.sync_api import expect

from lanes.units import DAY, MINUTE, SECOND
from tests.browser import count_pixels
from tests.rig import wait_for

HOSTILE = "<img src=x onerror=alert(1)>"
GREEN, SHADED = "g > r + 60", "r > 245 && b > 200 && b < 225"


def visit(page, running, **route):
    return page.goto(f"http://{running.address}/#{urllib.parse.urlencode(route)}")


def bars(page):
    return int(page.locator(".plot[data-bars]").get_attribute("data-bars"))


@pytest.mark.parametrize("interval", ["1s", "tick"])
def test_a_chart_moves_marks_the_hole_of_a_restart_and_fills_what_it_missed(daemon, wire, page, interval):
    running = daemon('class.default = {max_age = "2s", silent_after = "1h"}')
    wire.publish(
        [{"symbol": "A", "time": time.time_ns() - (20 - n) * SECOND, "price": 5e-6 + n * 1e-8} for n in range(13)]
    )
    running.settle(13)
    visit(page, running, series="x:A", interval=interval)
    expect(page.locator(".last")).to_have_text("0.00000512")
    expect(page.locator(".age")).to_contain_text("stale")
    wait_for(lambda: bars(page) == 13)
    wait_for(lambda: wire.publish({"symbol": "A", "price": 6e-6}) or "fresh" in page.inner_text(".age"))
    expect(page.locator(".legend")).to_contain_text("0.00000600")
    assert count_pixels(page, SHADED) < 50
    running.stop()
    expect(page.locator("#health")).to_have_text("The daemon does not answer")
    before = bars(page)
    # These wait in JetStream, and are too old to go live once the daemon is back.
    wire.publish({"symbol": "A", "time": time.time_ns() + SECOND, "price": 7e-6}, subject="durable.x")
    time.sleep(3.1)
    running.start()
    expect(page.locator(".legend")).to_contain_text("0.00000700")
    wait_for(lambda: wire.publish({"symbol": "A", "price": 8e-6}) or "0.00000800" in page.inner_text(".legend"))
    expect(page.locator(".gaps")).to_contain_text("the daemon was stopped")
    assert wait_for(lambda: count_pixels(page, SHADED) > 2_000)
    assert bars(page) >= before + 2


def test_the_first_tick_opens_its_chart_and_hostile_text_stays_text(daemon, wire, page):
    running, requests = daemon(), []
    page.on("request", lambda request: requests.append(request.url))
    assert "default-src 'none'" in visit(page, running).headers["content-security-policy"]
    expect(page.locator(".welcome")).to_contain_text("ticklane feed coinbase")
    wire.publish({"symbol": HOSTILE, "price": 1, "size": 1}, HOSTILE.encode())
    expect(page.locator("h1")).to_have_text(f"x:{HOSTILE}")
    expect(page.locator("#watchlist")).to_contain_text(HOSTILE)
    page.get_by_role("combobox", name="Search series").fill("onerror")
    expect(page.locator("#found")).to_contain_text(HOSTILE)
    page.get_by_role("link", name="Pipeline").click()
    expect(page.locator("#rejects code")).to_have_text(HOSTILE)
    assert page.locator("img").count() == 1
    assert all(url.startswith(f"http://{running.address}/") for url in requests)


def test_the_keyboard_finds_a_series_scrolls_back_and_the_address_holds_the_view(daemon, wire, page):
    running, now = daemon(), time.time_ns() // MINUTE * MINUTE
    wire.publish([{"symbol": "LONG", "time": now - n * MINUTE, "price": 5_000 - n, "size": 1} for n in range(1_300)])
    wire.publish([{"symbol": s, "time": now - 2 * DAY, "price": 4_000} for s in ("LONG", "ALONG", "A")])
    running.settle(1_303)
    visit(page, running, series="x:A")
    page.keyboard.press("/")
    page.keyboard.type("long")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("x:LONG")
    wait_for(lambda: bars(page) == 500 and count_pixels(page, GREEN) > 100)
    wait_for(lambda: page.locator(".plot").press("ArrowLeft") or bars(page) == 1_301)
    expect(page.locator("#movers")).to_contain_text(re.compile(r"LONG.*year high.*5,000\.00"))
    page.get_by_role("link", name="1h").press("Enter")
    page.get_by_label("Time zone").select_option("Asia/Tokyo")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    hour = time.strftime("%Y-%m-%d %H:00:00", time.gmtime(now // SECOND + 9 * 3_600))
    expect(page.locator(".legend")).to_contain_text(hour)
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.set_viewport_size({"width": 360, "height": 700})
    assert wait_for(lambda: page.evaluate("document.documentElement.scrollWidth <= 360"))


def test_a_curve_orders_its_points_and_leads_to_their_history(daemon, wire, page):
    running = daemon('class.default = {max_age = "1s", silent_after = "2s"}')
    wire.publish([{"symbol": "C", "point": point, "price": n} for n, point in enumerate(["10Y", "6M", "2Y"])])
    running.settle(3)
    visit(page, running, series="x:C")
    expect(page.locator(".curve a")).to_have_text(["6M", "2Y", "10Y"])
    wait_for(
        lambda: (
            wire.publish({"symbol": "C", "point": "2Y", "price": 7}) or "7.00" in page.locator(".curve").text_content()
        )
    )
    page.locator(".curve a", has_text="2Y").click()
    expect(page.locator(".legend")).to_contain_text("C 7.00")
    expect(page.locator(".age")).to_contain_text("silent")


def test_the_pipeline_says_what_is_wrong_and_replays_rejects(daemon, wire, page, store, proxy):
    link = proxy(store)
    running = daemon('source.x.unmapped = "reject"', store=link.url)
    visit(page, running, view="pipeline")
    expect(page.locator("#findings")).to_contain_text("All is well")
    wire.publish({"symbol": "A", "price": 1})
    expect(page.locator("#findings")).to_contain_text("Input is being rejected")
    expect(page.locator("#rejects")).to_contain_text("not in the source's map")
    running.configure("")
    running.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "Reloaded" in running.log)
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_role("status")).to_have_text("1 stored, 0 still rejected.")
    expect(page.locator("#ticks")).to_contain_text("1stored")
    assert running.fetch("/api/rejects/replay", {"Origin": "https://other.example"}, method="POST")[0] == 403
    link.cut()
    expect(page.locator("#findings")).to_contain_text("The store is away")


def test_a_party_signs_in_sees_only_its_series_and_is_signed_out_by_a_revocation(daemon, wire, page):
    running = daemon()
    wire.publish({"symbol": "HIDDEN", "price": 1}, {"symbol": "OPEN", "price": 2})
    running.settle(2)
    running.command("route", "add", "acme/fx", "x:O*")
    token = running.command("token", "create", "acme/fx").stdout.strip()
    wait_for(lambda: running.fetch("/api/series")[0] == 401)
    visit(page, running)
    for text, outcome in (("tl_wrong", "not valid"), (token, "x:OPEN")):
        page.get_by_label("Token").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(outcome)
    wait_for(lambda: wire.publish({"symbol": "OPEN", "price": 3}) or page.inner_text(".last") == "3.00")
    expect(page.locator("#health")).to_have_text("acme/fx")
    assert not re.search("HIDDEN|Pipeline", page.inner_text("body"))
    assert token not in page.url
    running.command("token", "revoke", token)
    expect(page.locator("h1")).to_have_text("Sign in")
