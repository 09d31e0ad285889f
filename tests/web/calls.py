"""A plain HTTP client, as a caller of freshrank would write one, and a thread for the server."""

import asyncio
import json
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from threading import Thread
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

MARKUP = '<img src=x onerror="document.title=1"></span><b>{a/b}%2F?#é'


class Answer(NamedTuple):
    status: int
    text: str
    headers: object

    @property
    def json(self):
        return json.loads(self.text)


def call(url, path, body=None, *, token=None, headers=None):
    """GET, or POST if there is a body. Bytes are sent as they are."""
    headers = dict(headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return Answer(response.status, response.read().decode(), response.headers)
    finally:
        connection.close()


def samples(text):
    """By name, followed by any label values: `freshrank_learned_total.click`."""
    return {
        ".".join([sample.name, *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@contextmanager
def in_background(coroutine):
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    thread = Thread(target=lambda: loop.run_until_complete(asyncio.wait([task])))
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
        with suppress(asyncio.CancelledError):
            task.result()
