"""The pages in a real Chromium: over the demo, over the embedded shell, and over set figures."""

import re
import signal
import subprocess
import sys
import time

import msgspec
import pytest
from playwright.sync_api import expect

from freshrank.core.experiments.figures import (
    ArmStatus,
    Comparison,
    Difference,
    Feed,
    Result,
    Series,
    Trend,
)
from freshrank.messages import MAX_ID_LENGTH
from freshrank.streams.topics.reports import now_ms
from tests.web.calls import MARKUP, call
from tests.web.stage import staged

TOKEN = "a-token-for-this-test"
PHONE = {"width": 360, "height": 740}


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.setenv("FRESHRANK_HTTP_PORT", "0")
    monkeypatch.setenv("FRESHRANK_LEARNED_RETRIEVAL", "false")
    command = [sys.executable, "-m", "freshrank", "demo", "--serve", "--model=ftrl", "--arms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"http://\S+", line) for line in process.stdout)
            yield process, next(filter(None, lines))[0]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def site(make_site):
    with make_site(8) as (url, _, service):
        yield url, service.metrics


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=title))


def in_words(page, title):
    return page.get_by_role("img", name=f"{title}.")


def overflow(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def test_the_demo_shows_clicks_rising_and_its_arms_and_then_that_it_has_hung_or_ended(demo, page):
    process, url = demo
    page.goto(url)
    expect(page.locator("#headline")).to_contain_text(re.compile("(better|improved).*clicks up"))
    expect(page.locator("#state")).to_contain_text("simulated feed")
    expect(page.locator("#basis")).to_contain_text("of simulated time")
    # The rounds before the page was opened are there, from the first.
    curve = in_words(page, "Click rate").get_attribute("aria-label")
    first, last = map(float, re.search(r"From (\S+)% at 00:00:00 to (\S+)%", curve).groups())
    assert first < last and "Times are simulated" in curve
    expect(page.get_by_role("article", name="chance")).to_contain_text("Worse than the control")
    expect(page.get_by_role("article", name="trial")).to_contain_text("serves nobody")
    expect(page.locator("#facts")).to_contain_text("arm linear")
    page.locator("#list").hover()
    passed = page.locator("#list .item").first.inner_text()
    page.get_by_role("button", name="Click").nth(1).click()
    page.mouse.move(0, 0)
    expect(page.locator("#unclicks .id")).to_have_text([passed])  # once its window has closed

    process.send_signal(signal.SIGSTOP)
    expect(page.locator(".banner")).to_contain_text(re.compile(r"not answering.*\d s old"))
    expect(page.locator("#headline")).to_contain_text(re.compile("The feed (was|had)"))
    process.send_signal(signal.SIGCONT)
    expect(page.locator("#live")).to_have_text("Live")

    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    expect(page.locator("#live")).to_have_text("Not live")
    expect(page.locator("#pace")).to_contain_text("Not live")


def test_a_visitor_plays_a_user_by_pointer_and_by_keyboard_at_any_width(site, page, monkeypatch):
    url, metrics = site
    monkeypatch.setattr(type(metrics), "age_s", 0.0)  # no rounds are played, which is no outage
    page.goto(url)
    items, pace = page.locator("#list .item"), page.locator("#pace")
    expect(items).to_have_count(10)
    page.get_by_role("button", name="Dislike").first.hover()
    expect(pace).to_contain_text("Paused while you point at it")

    # The second click lands on the next item's button, at once or after the list has changed.
    disliked = items.first.inner_text()
    page.mouse.down()
    page.mouse.up()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.locator("#dislikes .id")).to_have_text([disliked])
    expect(page.locator("#list")).not_to_have_attribute("aria-busy", "true")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.mouse.move(0, 0)
    expect(pace).not_to_contain_text("Paused")
    assert disliked not in items.all_inner_texts()

    page.get_by_label("User id").focus()
    for _ in range(6):  # Inspect, the first row's three buttons, and the second's Why and Click
        page.keyboard.press("Tab")
    expect(pace).to_contain_text("Paused while it has the focus")
    clicked = items.nth(1).inner_text()
    page.keyboard.press("Enter")
    expect(page.locator("#clicks .id")).to_have_text([clicked])
    assert clicked not in items.all_inner_texts()
    expect(page.get_by_role("button", name="Click").nth(1)).to_be_focused()
    assert call(url, "/users/you").json["blocked_items"] == 1

    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".reasons .meaning").first).not_to_be_empty()
    figures = re.search(r"typical item scores (\S+), and this one (\S+\d)", page.inner_text(".why"))
    written = [*figures.groups(), *page.locator(".reasons .part").all_inner_texts()]
    typical, score, *parts = (float(text.replace("−", "-")) for text in written)
    assert typical + sum(parts) == pytest.approx(score, abs=0.0005 * len(written))
    assert figures[2] == page.locator("#list .score").nth(1).inner_text()
    assert abs(score - typical) > 0.001 * len(written)

    page.set_viewport_size(PHONE)
    long = "w" * MAX_ID_LENGTH
    call(url, "/demo/click", {"user": long, "item": long})
    page.get_by_label("User id").fill(long)
    page.keyboard.press("Enter")
    expect(page.locator("#clicks .id")).to_have_text([long])
    assert overflow(page) == 0
    assert all(item.bounding_box()["width"] > 250 for item in items.all())


def test_small_scores_stay_readable_and_a_new_demo_starts_afresh(site, page):
    changes = {}

    def changed(route):
        """As if clicks were a thousand times rarer, and the second item had been lifted."""
        answer = route.fetch().json()
        for entry in answer.get("items", ()):
            entry["score"] /= 1000
            if explanation := entry.get("explanation"):
                explanation["typical"] /= 1000
                for reason in explanation["reasons"]:
                    reason["part"] /= 1000
        if "/scores" in route.request.url:
            answer["items"].sort(key=lambda entry: -entry["score"])
            answer["items"].insert(1, answer["items"].pop())
        route.fulfill(json=answer | changes)

    page.route(re.compile("/(scores|rank|overview)"), changed)
    page.goto(site[0])
    expect(page.locator("#order")).to_contain_text("not by score alone")
    page.get_by_role("button", name="Why").first.click()
    expect(page.locator("#list .score").first).to_have_text(re.compile(r"0\.000+[1-9]\d\d$"))
    expect(page.locator(".reasons .part").first).to_have_text(re.compile("[1-9]"))
    changes["process"] = "another"
    expect(page.locator(".why")).to_have_count(0)
    page.unroute_all(behavior="ignoreErrors")


def test_nothing_looks_live_after_a_sleep_a_silence_or_a_restart(site, page, tmp_path):
    status = site[1].status
    live, banner = page.locator("#live"), page.locator(".banner")
    with staged(status, tmp_path) as stage:
        page.goto(stage.url)
        expect(live).to_have_text("Live")
        expect(page.locator(".stale")).to_have_count(0)

        with page.expect_request("**/overview*"):  # the computer sleeps with a request in flight
            held = []
            page.route("**/overview*", lambda route: held.append(route))
        page.clock.set_system_time(time.time() + 3600)
        expect(banner).to_contain_text("These figures are 60 min old")
        expect(chart(page, "Lag")).to_contain_text("60 min ago")
        page.unroute("**/overview*")
        expect(live).to_have_text("Live")

        stage.changes["trainer_reported_ms"] = now_ms() - 12_000  # before it counts as dead
        expect(live).to_have_text("Partly live")
        expect(page.locator("#feed.stale .age")).to_contain_text("the trainer's last report is")
        expect(page.locator("#health.stale")).to_have_count(0)
        expect(in_words(page, "Lag")).not_to_have_attribute("aria-label", re.compile("Gaps"))

    expect(banner).to_contain_text("not answering")
    expect(page.locator("#health.stale")).to_have_count(1)
    with staged(status, tmp_path, stage.port, lag=7) as stage:
        expect(live).to_have_text("Live")
        gap = re.compile(r"From 0 at .* to 7 at .* Gaps with no data: 1\.")
        expect(in_words(page, "Lag")).to_have_attribute("aria-label", gap)
        stage.is_reading = False
        expect(banner).to_contain_text("The server cannot read Kafka")


def test_trends_arms_and_declared_kinds_are_put_into_words(site, page, tmp_path):
    status = site[1].status
    start_ms, name = now_ms() - 3000, "watch_ms" * 5
    rates = {"click": 0.125, "dislike": 0.00031, name: 8100.0}
    series = Series(start_ms, 1000, [1, 0, 19], {k: [0.8 * r, None, r] for k, r in rates.items()})
    rising = Trend(change=0.25, low=0.2, high=0.31, better=True, verdict="rising")
    falling = Trend(change=-0.25, low=-0.3, high=-0.2, better=False, verdict="falling")

    def feed(click, until_ms=start_ms + 3000, **others):
        trends = {"click": click}
        return Feed(until_ms, 1000, rates, trends, history=[series], numeric=[name], **others)

    higher = Difference(change=0.1, low=0.03, high=0.18, better=True, verdict="higher")
    results = {
        "control": Result(0.5, 4000, 50_000, rates),
        "b": Result(0.5, 4100, 52_000, rates, {"click": higher, "dislike": Difference()}),
    }

    def arm(name, state, share, **others):
        return ArmStatus(name=name, model="dfn", state=state, share=share, **others)

    arms = [arm(name, "serving", 0.5, result=result) for name, result in results.items()]
    arms += [arm("c", "warming", 0, warm_up_left=1200), arm("d", "failed", 0, failure=MARKUP)]
    tests = [Comparison(start_ms, None, "", results)]
    headline, card = page.locator("#headline"), lambda name: page.get_by_role("article", name=name)
    page.set_viewport_size(PHONE)
    with staged(status, tmp_path, feed=feed(rising), arms=arms, tests=tests) as stage:
        page.goto(stage.url)
        expect(headline).to_have_text("The feed is getting better: clicks up 25%.")
        expect(page.locator("#basis")).to_contain_text("from 12.4% to 12.5%")  # not from one row
        expect(chart(page, "Click rate").locator(".when")).to_have_text("over the last 1 s")
        values = page.locator("#feed .values")
        expect(values).to_have_text(["12.5%", "0.031%", "8.1K"])
        expect(in_words(page, "Click rate")).to_have_attribute("aria-label", re.compile("data: 1"))
        height = chart(page, "Click rate").bounding_box()["height"]
        in_words(page, "Click rate").press("Home")
        expect(values.first).to_have_text("10%")
        assert chart(page, "Click rate").bounding_box()["height"] == height
        in_words(page, "Dislike rate").hover()
        page.wait_for_event("response")  # the readout outlasts new figures
        expect(chart(page, "Dislike rate").locator(".when")).to_have_text(re.compile("^at "))

        expect(card("b")).to_contain_text("Better than the control: clicks up 10%.")
        expect(card("b")).to_contain_text("+10% (+3% to +18%)")
        expect(page.locator("#arms code")).to_have_text(["freshrank promote b"])
        scale, bar = (page.locator(one).bounding_box() for one in (".interval", ".interval i"))
        ends = [(bar["x"] + end - scale["x"]) / scale["width"] for end in (0, bar["width"])]
        assert ends == pytest.approx([0.575, 0.95], abs=0.01)  # from -20% to +20%
        expect(page.locator(".arm").nth(2)).to_contain_text("1,200 more labels")
        expect(page.locator(".arm").nth(3)).to_contain_text(MARKUP)
        assert overflow(page) == 0

        stage.changes["arms"] = [arm("control", "shadow", 0), arm("b", "promoted", 1)]
        stage.changes["tests"] = [Comparison(start_ms, now_ms(), "b was promoted", results)]
        stage.changes["feed"] = feed(falling, since_start={"click": rising})
        expect(headline).to_have_text("The feed is getting worse: clicks down 25%.")
        expect(page.locator("#arms")).to_contain_text("until b was promoted")
        expect(page.locator("#arms code")).to_have_text(["freshrank promote --undo"])

        stage.changes["feed"] = feed(Trend(), start_ms - 7_200_000, since_start={"click": rising})
        expect(headline).to_have_text("The feed had improved since it began: clicks up 25%.")
        expect(page.locator("#basis")).to_contain_text("was shown 2 h ago")


def test_markup_in_ids_and_attributes_stays_text_behind_a_token(make_site, page):
    with make_site(2, http_token=TOKEN) as (url, _, service):
        call(url, "/demo/click", {"user": MARKUP, "item": MARKUP}, token=TOKEN)
        for n in range(10):  # so that the attribute weighs, and the item leads other users' lists
            call(url, "/demo/click", {"user": f"fan-{n}", "item": MARKUP}, token=TOKEN)
        service.engine.drain()
        for n in range(5):
            service.engine.values.add("item", n, {"tags": f"['{MARKUP}']"})
        misfits = service.engine.status().misfits
        service.metrics.record(msgspec.structs.replace(service.metrics.status, misfits=misfits))
        response = page.goto(url)
        assert "script-src 'self';" in response.headers["content-security-policy"]
        for token, words in (("wrong", "http_token"), (TOKEN, "refused")):
            expect(page.get_by_role("dialog")).to_contain_text(words)
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
        expect(page.locator("#facts .id")).to_have_text("you")
        expect(page.locator("#inputs")).to_contain_text("of shown items have attributes")
        expect(page.locator("#problems li", has_text="'tags'")).to_contain_text("<img src=x")
        page.get_by_role("button", name=f"Why {MARKUP}").click()
        expect(page.locator(".reasons")).to_contain_text(f"={MARKUP}")
        expect(page.locator(".why details")).to_contain_text("item.<img src=x")
        assert page.locator("main img, #inspector b").count() == 0

        page.get_by_label("User id").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator("#facts .id")).to_have_text(MARKUP)
        expect(page.locator("#clicks .id")).to_have_text(MARKUP)
        assert page.locator("main img, #inspector b").count() == 0
        assert (page.title().endswith("freshrank"), page.url) == (True, f"{url}/")

        page.get_by_role("link", name="API").click()
        page.locator("#rank").get_by_label("Body").fill('{"user": "<b>", "items": ["<img>"]}')
        page.locator("#rank").get_by_role("button", name="Send").click()
        expect(page.locator("#rank pre")).to_contain_text('"item": "<img>"')
        for name in "recommend", "similar":
            page.locator(f"#{name} summary").click()
            if name == "similar":
                page.locator("#similar [name=id]").fill(MARKUP)
            page.locator(f"#{name}").get_by_role("button", name="Send").click()
            expect(page.locator(f"#{name} pre")).to_contain_text(re.compile(r'^200.*"items"', re.S))
        assert page.locator("main img, main b").count() == 0
