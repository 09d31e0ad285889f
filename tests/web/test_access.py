import asyncio
import socket
from types import SimpleNamespace

import pytest

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.runtime.metrics import Metrics
from freshrank.web.listening import listen, url_of
from freshrank.web.server import serving
from tests.web.calls import call

TOKEN = "a-token-for-this-test"


@pytest.fixture
def ask(tmp_path):
    """One call to a real server with no roles behind it."""

    async def once(settings, path, **request):
        backend = SimpleNamespace(
            metrics=Metrics(tmp_path), deployment="", unready=lambda: "starting"
        )
        with listen(settings) as listener:
            async with serving(backend, settings, listener):
                return await asyncio.to_thread(call, url_of(listener), path, **request)

    def run(path, http_token=None, **request):
        return asyncio.run(once(load_settings(http_port=0, http_token=http_token), path, **request))

    return run


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN + "x", "tökén"])
def test_a_wrong_token_is_refused(ask, token):
    answer = ask("/metrics", TOKEN, token=token)
    assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_the_token_admits_any_host_name(ask):
    assert ask("/metrics", f"{TOKEN}\n", token=TOKEN, headers={"Host": "feed.test"}).status == 200


@pytest.mark.parametrize("http_token", [None, TOKEN])
def test_probes_need_no_token_and_take_any_host_name(ask, http_token):
    assert ask("/health/live", http_token, headers={"Host": "pod.test"}).status == 200
    assert ask("/health/ready", http_token).json == {"error": "starting"}


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("feed.test", 403),
        ("127.0.0.1.test", 403),
        ("[", 403),
    ],
)
def test_without_a_token_only_loopback_names_are_served(ask, host, status):
    assert ask("/metrics", headers={"Host": host}).status == status


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://feed.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_without_a_token_another_site_cannot_post(ask, headers):
    answer = ask("/rank", body={}, headers=headers)
    assert (answer.status, answer.json) == (
        403,
        {"error": "a page on another site may not post here"},
    )


@pytest.mark.parametrize("token", [None, "", " "])
def test_an_address_beyond_loopback_needs_a_token(token):
    with pytest.raises(FreshrankError, match="needs http_token"):
        load_settings(http_host="0.0.0.0", http_token=token)


def test_the_token_shows_in_no_message():
    assert TOKEN not in repr(load_settings(http_token=TOKEN))
    with pytest.raises(FreshrankError, match="without spaces") as refusal:
        load_settings(http_token=f"{TOKEN} more")
    assert TOKEN not in str(refusal.value)


def test_a_malformed_header_does_not_bring_the_token_into_the_log(ask, caplog):
    assert ask("/metrics", TOKEN, token=f"{TOKEN}\x01").status == 400
    assert TOKEN not in caplog.text


@pytest.mark.parametrize("address", ["worker:8080", "http://me:secret@worker", "http://worker/api"])
def test_an_advertised_address_is_only_a_scheme_a_host_and_a_port(address):
    with pytest.raises(FreshrankError, match="http_advertise: must be like http://HOST:PORT"):
        load_settings(http_advertise=address)


def test_a_taken_port_gives_way_only_if_nobody_asked_for_it():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        asked = load_settings(http_port=port)
        with pytest.raises(FreshrankError, match=f"cannot serve HTTP on 127.0.0.1 port {port}"):
            listen(asked)
        by_default = type(asked).model_construct(set(), **dict(asked))
        with listen(by_default) as listener:
            assert listener.getsockname()[1] not in (0, port)
