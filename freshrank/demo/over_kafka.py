"""`freshrank demo --kafka`: the same simulated feed, through the client and a real broker."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple
from itertools import islice, takewhile
from tempfile import TemporaryDirectory
from threading import Event, Thread

from freshrank.client import Client
from freshrank.config import Settings
from freshrank.demo.loop import WINDOW_MS, Outcome, Policy, demo_world, describe, play, send
from freshrank.demo.simulation import TOPICS, Activity, Feed
from freshrank.errors import FreshrankError
from freshrank.messages import ItemUpdate, Ranking, ScoredItem, UserUpdate
from freshrank.streams.admin.status import read_status
from freshrank.streams.kafka.admin import admin_client
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.layout import ensure_topics

_ID_PREFIX = "simulated-"
_NOBODY = ""  # the user of the default list
_PATIENCE_S = 180
_ROUNDS_PER_TOTAL = 100
_SIMULATED_ITEM = re.compile(rf'"author":"({"|".join(TOPICS)})-author-\d"'.encode())


class OverKafka(Policy):
    """A deployment as a policy: the public client, in wall time, and the lists on its topics."""

    def __init__(self, client: Client) -> None:
        self._lists: dict[str, Ranking] = {}
        self._client = client
        self._heard, self._closed = Event(), Event()
        self._run = f"{_ID_PREFIX}{self.now_ms()}-"  # or a second demo would be taken for a resend
        for rankings in client.scores(from_start=False), client.default_scores():
            Thread(target=self._listen, args=[rankings], daemon=True).start()

    def lists(self, users: Sequence[str]) -> list[Sequence[ScoredItem]]:
        rankings = (self._lists.get(user) or self._lists.get(_NOBODY) for user in users)
        return [ranking.items if ranking else () for ranking in rankings]

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
        describe(self._client, items, users)

    def deliver(self, activity: Activity, until_ms: int) -> None:
        parts = activity.impressions, activity.clicks, activity.dislikes
        # Nothing is sent before it has happened.
        self._sleep_until(max(int(part[-1].ts or 0) for part in parts if part))
        send(self._client, activity, self._run)
        self._client.flush()
        if not self._lists:
            self._wait_for_a_list()
        self._sleep_until(until_ms)

    def list_as_of(self, user: str, ts: int) -> Ranking:
        while user not in self._lists or self._lists[user].as_of < ts:
            self._wait_for_a_list()
        return self._lists[user]

    def close(self) -> None:
        """Stop listening, so that the topics or the broker may go."""
        self._closed.set()

    def _listen(self, rankings: Generator[Ranking, None, None]) -> None:
        try:
            with closing(rankings):
                for ranking in takewhile(lambda _: not self._closed.is_set(), rankings):
                    self._lists[ranking.user] = ranking
                    self._heard.set()
        except FreshrankError:
            if not self._closed.is_set():
                raise

    def _sleep_until(self, ms: int) -> None:
        time.sleep(max(ms - self.now_ms(), 0) / 1000)

    def _wait_for_a_list(self) -> None:
        if not self._heard.wait(_PATIENCE_S):
            raise FreshrankError(f"no list arrived on `scores` within {_PATIENCE_S} s")
        self._heard.clear()


@contextmanager
def over_kafka(settings: Settings, say: Callable[[str], None]) -> Iterator[OverKafka]:
    """Feed the running deployment only if it has no real traffic; else run one for the demo."""
    with ExitStack() as stack:
        if _is_running(settings) and _is_all_simulated(settings):
            say("Feeding the running deployment, which learns only as its windows close.\n")
        else:
            settings = settings.model_copy(update={"prefix": f"demo-{time.time_ns():x}"})
            say(f"Running a deployment under --prefix {settings.prefix}, until the demo ends.\n")
            stack.enter_context(_deployment(settings))
        yield stack.enter_context(closing(OverKafka(stack.enter_context(Client(settings)))))


def feed_endlessly(settings: Settings, visitors: int) -> Iterator[Outcome]:
    """Feed a deployment that has no real traffic, and give the totals of each minute."""
    deadline = time.monotonic() + _PATIENCE_S
    while not _is_running(settings):
        if time.monotonic() > deadline:
            raise FreshrankError(
                f"no trainer has reported in {_PATIENCE_S} s; start `freshrank run` with the same "
                "--kafka and --prefix"
            )
        time.sleep(1)
    if not _is_all_simulated(settings):
        raise FreshrankError(
            "this deployment has real traffic, and simulated users would spoil its model; run "
            "another under its own --prefix, and feed that"
        )
    with Client(settings) as client:
        _withdraw_simulated_items(client)
        feed = Feed(demo_world(visitors=visitors), settings.seed)
        rounds = play(feed, OverKafka(client), sys.maxsize)
        while group := list(islice(rounds, _ROUNDS_PER_TOTAL)):
            yield Outcome.total(group)


def _withdraw_simulated_items(client: Client) -> None:
    """An earlier feed's items would fill the lists, and this feed's users cannot see them."""
    latest = {record.key: record.value for record in read(client.settings, client.topics.items)}
    for key, value in latest.items():
        if key and value and _SIMULATED_ITEM.search(value):
            client.remove_item(key.decode())


def _is_running(settings: Settings) -> bool:
    with admin_client(settings) as admin:
        if Topics.under(settings.prefix).control not in admin.list_topics():
            return False
    return read_status(settings).live_trainer


def _is_all_simulated(settings: Settings) -> bool:
    if read_status(settings).rekeyed:  # its traffic is in other topics
        return False
    topics, mark = Topics.under(settings.prefix), f'"{_ID_PREFIX}'.encode()
    return all(
        mark in (record.value or b"")
        for topic in (topics.impressions, topics.clicks)
        for record in read(settings, topic)
    )


@contextmanager
def _deployment(settings: Settings) -> Iterator[None]:
    _, *topics = astuple(ensure_topics(settings).topics)
    given = {name: getattr(settings, name) for name in ("kafka", "prefix", "model", "device")}
    given |= {"role": "all", "window": f"{WINDOW_MS}ms", "settle": "200ms", "http_port": "0"}
    environment = os.environ | {f"FRESHRANK_{name.upper()}": value for name, value in given.items()}
    with TemporaryDirectory(prefix="freshrank-") as folder:
        command = [sys.executable, "-m", "freshrank", "run", "--state", folder]
        process = subprocess.Popen(command, env=environment)
        try:
            while not read_status(settings).live_partitions:
                if process.poll() is not None:
                    raise FreshrankError(
                        "the demo's `freshrank run` stopped; see its message above"
                    )
                time.sleep(0.5)
            yield
        finally:
            process.terminate()
            process.wait()
            with admin_client(settings) as admin:
                admin.delete_topics(topics)
