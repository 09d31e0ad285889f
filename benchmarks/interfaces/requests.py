"""Times each HTTP operation of a worker with the default models and nothing else to do."""

import json
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import cluster
from benchmarks.interfaces.timing import Figures, median_ms
from benchmarks.traffic import Traffic
from tests import released

_RULE = "item.duration_ms < 30000"


def operations(traffic: Traffic) -> dict[str, object]:
    """For each, a function from a number to a path and a body."""

    def user(number: int) -> int:
        return number % traffic.user_count

    def rank(count: int, query: str = "") -> object:
        def items(number: int) -> list[int]:
            return [(number * 101 + at) % traffic.item_count for at in range(count)]

        return lambda n: (f"/rank{query}", {"user": user(n), "items": items(n)})

    clicked = traffic.log.filter(click=1)["item"]
    return {
        "`/rank`, 10 items": rank(10),
        "`/rank`, 100": rank(100),
        "`/rank`, 500": rank(500),
        "`/rank`, 10, explained": rank(10, "?explain=true"),
        "`/users/{id}/scores`": lambda n: (f"/users/{user(n)}/scores", None),
        "`/recommend` with a rule": lambda n: ("/recommend", {"user": user(n), "where": _RULE}),
        "`/items/{id}/similar`": lambda n: (f"/items/{clicked[n]}/similar", None),
        "`/users/{id}`": lambda n: (f"/users/{user(n)}", None),
        "`/overview`": lambda _: ("/overview", None),
        "`/metrics`": lambda _: ("/metrics", None),
    }


def figures(tree: Path, address: str, traffic: Traffic) -> Figures:
    with cluster.deployment_on(address, window="2s") as made:
        cluster.send_attributes(made, traffic)
        messages = cluster.messages_of(traffic.log, delay_ms=1000)
        cluster.send(cluster.producer_for(address), made.topics.prefix, messages)
        cluster.start_roles(made, ["worker", "trainer"], released.program(tree))
        made.wait_until_learned(*traffic.counts)
        made.stop("trainer")
        cluster.wait_for_lists(made)
        with closing(HTTPConnection(urlsplit(made.url("worker")).netloc)) as connection:

            def status_of(path: str, body: object) -> int:
                connection.request("POST" if body else "GET", path, body and json.dumps(body))
                with connection.getresponse() as response:
                    response.read()
                    return response.status

            for name, request in operations(traffic).items():
                if tree != released.ROOT and status_of(*request(0)) in (400, 404):
                    continue  # the release lacks it

                def call(number: int, request: object = request) -> None:
                    assert status_of(*request(number)) == 200, request(number)

                yield f"{name}, ms", median_ms(call)
