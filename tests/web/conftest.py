from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
from playwright.sync_api import expect, sync_playwright

from freshrank.config import load_settings
from freshrank.config.models import DeepOptions, WideOptions
from freshrank.demo.loop import Policy, demo_world, in_process, play
from freshrank.demo.simulation import Feed
from freshrank.demo.web import Playground
from freshrank.messages import ItemUpdate
from freshrank.web.listening import listen, url_of
from tests.web.calls import MARKUP, in_background

SMALL = {
    "learned_retrieval": False,
    "max_items": 4096,
    "wide": WideOptions(rows=1 << 20),
    "deep": DeepOptions(counter_rows=1 << 16, embedding_rows=1 << 12),
}
# Only tastes count, and they are strong.
_ABSENT = dict.fromkeys(["turnover", "quality", "mood", "ageing", "position_bias"], 0)
WORLD = replace(demo_world(), users=30, visitors=30, items=200, fatigue=1, hatred=1, **_ABSENT)


@contextmanager
def _site(rounds, **given):
    settings = load_settings(**{"model": "ftrl", "http_port": 0, **SMALL, **given})
    with in_process(settings) as service, listen(settings) as listener:
        feed = Feed(WORLD)
        with patch.object(service, "lists", Policy().lists):  # so that users meet every topic
            list(play(feed, service, rounds))
        updates = [ItemUpdate("gone", removed=True), ItemUpdate(MARKUP, {MARKUP: MARKUP})]
        service.describe(updates, [])
        # No more rounds are played, so nothing changes but what a test changes.
        with in_background(Playground(service).serve(listener, iter(()))):
            yield url_of(listener), feed, service


@pytest.fixture(scope="session")
def make_site():
    """A real server over the embedded shell: its address, its feed and its service."""
    return _site


@pytest.fixture(scope="module")  # no longer: its event loop would be in other tests' way
def browser(chromium):
    program, *flags = chromium
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        own = [flag for flag in flags if not flag.startswith("--user-data-dir")]  # it makes one
        yield playwright.chromium.launch(executable_path=program, args=own)


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the policy, or a call to another host."""
    page, problems = browser.new_page(viewport={"width": 1360, "height": 800}), []
    page.on("pageerror", problems.append)
    page.on("console", lambda note: "Policy" in note.text and problems.append(note.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
    yield page
    page.close()
    assert not problems
