import re
import signal
import subprocess
import sys

import msgspec
import pytest
from playwright.sync_api import expect

from tests.web.calls import MARKUP, call

TOKEN = "a-token-for-this-test"


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.setenv("FRESHRANK_HTTP_PORT", "0")
    monkeypatch.setenv("FRESHRANK_LEARNED_RETRIEVAL", "false")
    command = [sys.executable, "-m", "freshrank", "demo", "--serve", "--rounds=5", "--model=ftrl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"http://\S+", line) for line in process.stdout)
            yield process, next(filter(None, lines))[0]
        finally:
            process.kill()


def test_a_visitor_dislikes_an_item_in_the_demo_and_the_list_changes(demo, page):
    process, url = demo
    page.goto(url)
    expect(page.locator("#state")).to_contain_text("simulated feed")
    expect(page.locator(".chart", has_text="Log-loss").locator("b")).to_have_text(
        re.compile(r"0\.\d")
    )
    items = page.locator("#list .item")
    expect(items).to_have_count(10)

    page.get_by_role("button", name="Dislike").first.click()
    expect(page.locator("#dislikes .id")).to_have_count(1)
    disliked = page.locator("#dislikes .id").inner_text()
    expect(items).to_have_count(10)
    assert disliked not in items.all_inner_texts()
    dropped = call(url, "/rank", {"user": "you", "items": [disliked]}).json["dropped"]
    assert dropped == [{"item": disliked, "reason": "disliked"}]

    expect(page.locator("#list")).not_to_have_attribute("aria-busy", "true")
    before = items.all_inner_texts()  # it stands still under the pointer
    page.get_by_role("button", name="Click").nth(1).click()
    expect(page.locator("#clicks .id")).to_have_text([before[1]])
    assert before[1] not in items.all_inner_texts()
    page.mouse.move(0, 0)
    expect(page.locator("#unclicks .id")).to_have_text([before[0]])  # once its window has closed

    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0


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
        expect(page.locator("#inputs .warn", has_text="'tags'")).to_contain_text("<img src=x")
        page.get_by_role("button", name=f"Why {MARKUP}").click()
        expect(page.locator(".why:visible")).to_contain_text(f"={MARKUP}")
        expect(page.locator(".why:visible")).to_contain_text("item.<img src=x")
        assert page.locator("main img, #inspector b").count() == 0

        page.get_by_label("User id").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator("#facts .id")).to_have_text(MARKUP)
        expect(page.locator("#clicks .id")).to_have_text(MARKUP)
        assert page.locator("main img, #inspector b").count() == 0
        assert (page.title(), page.url) == ("freshrank", f"{url}/")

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
