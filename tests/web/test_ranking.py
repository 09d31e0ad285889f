import json
import re
from pathlib import Path
from urllib.parse import quote, urlencode

import msgspec
import numpy as np
import pytest
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate

from freshrank.demo.simulation import Activity
from freshrank.messages import Feedback, Impression
from tests.web.calls import MARKUP, call

MANUAL = Path(__file__).parents[2] / "docs" / "http.md"


@pytest.fixture(scope="module")
def site(make_site):
    with make_site(25, explore_share=0) as made:
        yield made


@pytest.fixture
def url(site):
    return site[0]


def names(answer):
    return [entry["item"] for entry in answer["items"]]


def test_candidates_on_topics_that_the_user_dislikes_sink(site):
    url, feed, _ = site
    items, positions = [update.item for update in feed.catalogue()], []
    for profile in feed.profiles():
        ranked = call(url, "/rank", {"user": profile.user, "items": items}).json
        scores = [entry["score"] for entry in ranked["items"]]
        assert scores == sorted(scores, reverse=True)
        assert {*names(ranked), *(one["item"] for one in ranked.get("dropped", []))} == set(items)
        unwelcome = np.isin(
            list(map(feed.topic_of, names(ranked))), feed.disliked_topics(profile.user)
        )
        positions += list(np.flatnonzero(unwelcome) / len(scores))
    assert np.mean(positions) > 0.6  # by chance, 0.5


def test_scores_are_the_published_list_and_rank_agrees_with_them(site):
    url, _, service = site
    listed = call(url, "/users/user-003/scores").json
    assert listed == msgspec.to_builtins(service.engine.rank(["user-003"])[0])
    ranked = call(url, "/rank", {"user": "user-003", "items": names(listed)[::-1]}).json
    assert ranked == listed == call(url, "/recommend", {"user": "user-003"}).json


def test_disliked_and_removed_items_are_dropped_and_clicked_ones_are_not(url):
    call(url, "/demo/dislike", {"user": 7, "item": "nasty"})
    call(url, "/demo/click", {"user": "7", "item": 5})
    ranked = call(url, "/rank", {"user": 7, "items": ["nasty", 5, "gone", "5", "unheard-of"]}).json
    assert sorted(names(ranked)) == ["5", "unheard-of"]
    assert ranked["dropped"] == [
        {"item": "nasty", "reason": "disliked"},
        {"item": "gone", "reason": "removed"},
    ]
    assert names(call(url, "/rank", {"user": "007", "items": ["nasty"]}).json) == ["nasty"]


def test_an_unknown_user_is_answered_and_not_recorded(site):
    url, _, service = site
    users = service.engine.partition.progress.users
    ranked = call(url, "/rank", {"user": "stranger", "items": ["z", "y", "x"]}).json
    assert (names(ranked), ranked["as_of"]) == (["z", "y", "x"], None)
    assert call(url, "/rank", {"user": "stranger", "items": []}).json["items"] == []
    assert len(call(url, "/users/stranger/scores").json["items"]) == 20
    assert service.engine.partition.progress.users == users


def test_the_context_decides_and_defaults_to_the_latest(make_site):
    with make_site(0) as (url, _, service):
        for user in [*map(str, range(20)), "ann"]:  # no one user can teach what a tab means
            for tab, liked in ("news", "a"), ("sport", "b"):
                now = service.now_ms()
                shown = [Impression(user, ["c", "a", "b"], ts=now, context={"tab": tab})]
                clicked = [Feedback(user, liked, now + 1)]
                service.deliver(Activity([], shown, clicked, []), now + 2000)

        def best(**context):
            return names(call(url, "/rank", {"user": "ann", "items": ["a", "b"], **context}).json)[
                0
            ]

        assert [best(context={"tab": "news"}), best(context={"tab": "sport"}), best()] == list(
            "abb"
        )


def test_a_surface_gives_its_context_objective_and_size_to_every_call(make_site):
    surfaces = {
        "sport": {"context": {"tab": "sport"}, "top_k": 1},
        "worst": {"context": {"tab": "sport"}, "objective": {"click": -1}},
    }
    with make_site(0, surfaces=surfaces, explore_share=0) as (url, _, service):
        for number in range(40):
            now, (tab, liked) = service.now_ms(), [("news", "a"), ("sport", "b")][number % 2]
            shown = [Impression(number, ["a", "b"], ts=now, context={"tab": tab})]
            service.deliver(Activity([], shown, [Feedback(number, liked, now + 1)], []), now + 2000)
        bodies = {"/recommend": {"where": "item.id IN ('a', 'b')"}, "/rank": {"items": ["a", "b"]}}
        for path, body in bodies.items():

            def ask(path=path, body=body, **options):
                return call(url, f"{path}?explain=true", {"user": "ann"} | body | options).json

            assert names(ask(surface="sport")) == (["b", "a"] if path == "/rank" else ["b"])
            assert names(ask(surface="sport", context={"tab": "news"}))[0] == "a"
            assert names(ask(surface="worst")) == ["a", "b"]
            wide = ask(surface="sport")["items"][0]["explanation"]["wide"]
            assert "item=b × context.tab=sport" in [one["feature"] for one in wide]


def test_similar_items_are_found_whatever_their_ids_hold(make_site):
    ids = [MARKUP, "a/b/similar", "https://x.example/a?b=c#d", "..", "a b+c", "100%", "a\nb", "7"]
    with make_site(0) as (url, _, service):
        for number, name in enumerate(ids):
            for twin in name, f"twin-{number}":
                service.learner.item(twin, {"pair": f"p{number}"})
        for number, name in enumerate(ids):
            found = call(url, f"/items/{quote(name, safe='')}/similar?k=1").json
            assert (found["item"], names(found)) == (name, [f"twin-{number}"])
            assert found["items"] == [one._asdict() for one in service.learner.similar(name, 1)]
        assert call(url, "/items/unheard-of/similar").json["items"] == []


def test_the_inspector_gives_sequences_variance_and_class(make_site):
    with make_site(0) as (url, _, service):
        start = service.now_ms()
        shown = [Impression(MARKUP, ["skipped", "bad"], ts=start)]
        clicks = [Feedback(MARKUP, f"c{s}", start + 1000 * s) for s in (1, 2, 4, 7)]
        dislikes = [Feedback(MARKUP, "bad", start + 500)]
        service.deliver(Activity([], shown, clicks, dislikes), start + 8000)
        assert call(url, f"/users/{quote(MARKUP, safe='')}").json == {
            "user": MARKUP,
            "as_of": start + 7000,
            "clicks": [{"item": f"c{s}", "age_s": 7 - s} for s in (7, 4, 2, 1)],
            "dislikes": [{"item": "bad", "age_s": 6.5}],
            "unclicks": [{"item": "skipped", "age_s": 7}],
            "interval_variance": pytest.approx(2 / 3),  # of the gaps 1, 2 and 3
            "class": "uniform",
            "blocked_items": 1,
        }
        assert call(url, "/overview").json["overview"]["uniform_users"] == 1
        service.engine.partition.forget([MARKUP, "nobody"])
        assert service.engine.partition.progress.uniform_users == 0


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/rank", b"{", 400, "truncated"),
        ("/rank", b'{"user": "\xff", "items": []}', 400, "UTF-8"),
        ("/rank", {"items": []}, 400, "`user`"),
        ("/rank", {"user": "u", "candidates": []}, 400, "unknown field `candidates`"),
        ("/rank", {"user": "u", "items": [None]}, 400, "$.items[0]"),
        ("/rank", {"user": "u", "items": list(range(1001))}, 400, "<= 1000"),
        ("/rank", {"user": "u", "items": [], "context": {"a": [1] * 257}}, 400, "limit is 256"),
        ("/rank", {"user": "u", "items": ["x" * 500] * 600}, 413, "262144"),
        ("/rank", {"user": "u", "items": [], "surface": "rail"}, 400, "no surface 'rail'"),
        ("/rank", {"user": "u", "items": [{"features": {}}]}, 400, "`item`"),
        ("/rank", {"user": "u", "items": [{"item": 1, "features": {"a": [1] * 257}}]}, 400, "256"),
        ("/recommend", {"k": 1}, 400, "`user`"),
        ("/recommend", {"user": "u", "page": 2}, 400, "unknown field `page`"),
        ("/recommend", {"user": "u", "k": 0}, 400, ">= 1 - at `$.k`"),
        ("/recommend", {"user": "u", "k": 501}, 400, "<= 500 - at `$.k`"),
        ("/recommend", {"user": "u", "exclude": [1] * 5001}, 400, "<= 5000 - at `$.exclude`"),
        ("/recommend", {"user": "u", "surface": ""}, 400, "the surfaces are default"),
        ("/recommend", {"user": "u", "surface": "rail", "anchor": 1}, 400, "no surface 'rail'"),
        ("/recommend", {"user": "u", "where": "item.price <"}, 400, "where: "),
        ("/recommend", {"user": "u", "where": "shop.price < 3", "anchor": 1}, 400, "shop"),
        ("/recommend", {"user": "u", "where": "(" * 100_000}, 400, "where: "),
        ("/recommend", {"user": "u", "context": {"a": [1] * 257}}, 400, "limit is 256"),
        ("/items/a/similar?k=few", None, 400, "`$.k`"),
        ("/items/a/similar?k=0", None, 400, ">= 1"),
        ("/items/a/similar?k=501", None, 400, "limit is 500"),
        ("/items/a/similar?surface=rail", None, 400, "no surface 'rail'"),
        ("/items/a/similar?where=item.price%3C", None, 400, "where: "),
        ("/items/a/similar?item=b", None, 400, "takes only `k`, `surface`, `where`"),
        ("/rank", None, 405, "Not Allowed"),
        ("/users/u/scores?explain=maybe", None, 400, "true or false"),
        ("/users/" + "u" * 513, None, 400, "limit is 512"),
        ("/overview?after=noon", None, 400, "whole number"),
        ("/users/u/scores?limit=5", None, 400, "`limit`; this path takes only `explain`"),
        ("/users/u/scores?explain=1&explain=0", None, 400, "more than once"),
        ("/users/u?explain=true", None, 400, "`explain`; this path takes none"),
        ("/static/../server.py", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_with_its_cause(url, path, body, status, cause):
    answer = call(url, path, body)
    assert (answer.status, cause in answer.json["error"]) == (status, True), answer.text


def test_a_request_at_every_limit_is_answered(url):
    context = {f"field-{number}": 10**number for number in range(256)}
    question = {"user": "u" * 512, "items": list(range(1000)), "context": context}
    assert len(call(url, "/rank?explain=true", question).json["items"]) == 1000


def test_the_openapi_document_is_valid_and_true(url):
    document = call(url, "/openapi.json").json
    validate(document)
    texts = {"surface": "default", "where": "item.topic <> 'news'"}
    for path, methods in document["paths"].items():
        (operation,) = methods.values()
        media = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        query = urlencode(
            {
                p["name"]: texts.get(p["name"], 1)
                for p in operation["parameters"]
                if p["in"] == "query"
            }
        )
        answer = call(url, path.replace("{id}", "user-001") + f"?{query}", media.get("example"))
        assert answer.status == 200
        schema = operation["responses"]["200"]["content"][answer.headers.get_content_type()][
            "schema"
        ]
        content = answer.text if path == "/metrics" else answer.json
        OAS31Validator(schema | {"components": document["components"]}).validate(content)


def test_every_route_refuses_a_query_parameter_that_it_does_not_know(url):
    paths = call(url, "/openapi.json").json["paths"]
    for path in [*paths, "/", "/docs", "/openapi.json", "/static/page.js"]:
        body = {} if "post" in paths.get(path, {}) else None
        answer = call(url, path.replace("{id}", "user-001") + "?offset=20", body)
        assert (answer.status, "parameter `offset`" in answer.json["error"]) == (400, True), path


def test_the_manuals_calls_are_answered(url):
    calls = re.findall(
        r"^curl '?http://[^/]+([^\s']+)'?(?: .*-d '(.*)')?", MANUAL.read_text(), re.M
    )
    statuses = [call(url, path, json.loads(body or "null")).status for path, body in calls]
    assert statuses == [200] * 7
