"""What a `where` means, and what is refused."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from random import Random

import numpy as np
import pytest

from freshrank.config import load_settings
from freshrank.config.saving import from_saved, to_save
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.list_request import Breach, ListRequest
from freshrank.core.serving.scorer import Scorer
from freshrank.errors import FreshrankError, RuleError
from freshrank.kernels.columns import Ragged
from freshrank.rules.parsing import parse
from freshrank.schema.attribute_columns import AttributeColumns, Field
from freshrank.schema.events import tokens_of
from freshrank.schema.keys import key_of, keys_of
from freshrank.state.items.catalogue import Catalogue
from tests.driver import small_settings
from tests.rules import oracle

SETTINGS = small_settings(model="ftrl", learned_retrieval=False)


@pytest.fixture(scope="module")
def bundle():
    return ModelBundle(SETTINGS, "cpu")


def scorer_of(bundle, items):
    catalogue = Catalogue(1000)
    catalogue.update_all(items)
    return Scorer(SETTINGS, bundle, catalogue)


def passed(scorer, items, where, user=None, context=None):
    """By the view of all items, which the check of given ones must agree with."""
    serving, keys, request = scorer.nobody(0), keys_of(items), ListRequest(where=where)
    profile, latest = tokens_of("user", user), tokens_of("context", context)
    serving.views.facts["user"] = key_of("ann")
    views = serving.views._replace(profile=Ragged.of([profile]), context=Ragged.of([latest]))
    serving = serving._replace(views=views)
    held = scorer.view(serving, request).holds(keys)
    assert (held == (scorer.breaches(serving, Ragged.of([keys]), request) == Breach.NONE)).all()
    return [name for name, is_held in zip(items, held, strict=True) if is_held]


def test_random_rules_mean_what_the_oracle_says(bundle):
    random, sizes = Random(0), set()
    items = {f"i{n}": oracle.random_item(random) for n in range(80)}
    scorer = scorer_of(bundle, items)
    for _ in range(600):
        where, holds = oracle.random_condition(random, 3)
        user, context = oracle.random_user(random), oracle.random_context(random)
        sides = {"user": user, "context": context}
        expected = [name for name, own in items.items() if holds(sides | {"item": own})]
        assert passed(scorer, items, where, user, context) == expected, (where, sides)
        sizes.add(len(expected))
    assert len(sizes) > 50


MS = 1_767_225_600_000  # 2026-01-01


@pytest.mark.parametrize(
    ("where", "user", "passing", "failing"),
    [
        ("item.x <= 19.99", None, [19.99, "19.99", "19.990", 19], [19.990001, "20", "cheap", None]),
        ("item.x <= user.y", 19.99, [19.99, 19.989999], [19.990001, [1, 2]]),
        ("item.x < user.y", "19.90", [19.89], [19.9]),
        ("item.x <= user.y", "eighteen", [], [0]),
        ("item.x = user.y", 19.99, [19.99, "19.99"], [19.990001]),
        ("item.x = user.y", 2**60 + 1, [2**60 + 1, str(2**60 + 1)], [2**60, 2**60 + 2]),
        (f"item.x = {2**60 + 1}", None, [2**60 + 1, str(2**60 + 1)], [2**60]),
        ("item.x > user.y", MS + 12_345, [MS + 12_346], [MS + 12_345]),
        ("item.x > user.y", MS // 1000 + 1, [MS // 1000 + 2], [MS // 1000 + 1]),
        ("item.x >= user.y", -20_260_101, [-20_260_101], [-20_260_102]),
        ("item.x AND user.y = 16777216", 16_777_217, [], [True]),
        ("item.x > '2026-01-01'", None, [MS + 1, "2026-01-01T00:00:01Z"], [MS, "2025-12-31"]),
        ("item.x > user.y", "2026-01-01", [MS + 1, "2026-01-02"], [MS, "1999-12-31"]),
        ("item.x = 19.99", None, [float(np.float32(19.99)), " 19.99 "], [19.9899997]),
        ("item.x > 600000.1", None, [600000.125], [600000.1]),
        ("item.x = 20", None, [20, 20.0, "20", "20.00", [3, 20]], [20.5, "twenty"]),
        ("item.x = '1.10'", None, ["1.10"], ["1.1", 1.1]),
        ("item.x = 'It''s'", None, ["It's"], ["it's"]),
        ("item.x", None, [True, "true", "TRUE", 1, 3], [False, "false", 0, "yes", None]),
        ("NOT item.x", None, [False, "False", 0], [True, "yes", None]),
        ("item.x = TRUE", None, [True, "True", 1], [False, None]),
        ("item.x <> 'a'", None, ["b", ["b", "c"]], ["a", ["b", "a"], None, []]),
        ("NOT (item.x = user.y)", None, [], ["a", None]),
        ("item.x NOT IN user.y", [], [], ["a"]),
        ("user.y IS NULL OR item.x NOT IN user.y", [], ["a", None], []),
        ("item.x IN user.y", ["a", 1.5, 7], ["a", 1.5, 7], ["b", 1]),
        ("item.x IN ('a', user.y)", "b", ["a", "b"], ["c"]),
        ("item.x * 2 = user.y", 5, [2.5], [5, None]),
        ("NOT (1 / item.x > 0)", None, [-1], [0, 1]),
        ("-item.x > -3", None, [2], [3]),
        ("item.x NOT BETWEEN 1 AND 2", None, [0, 2.5], [1, 2, None]),
        ('ITEM."X" = User.Y', "a", ["a"], ["A"]),
        ("item.x AND item.order IS NULL AND item.date IS NULL", None, [1], [0]),
        ("item.x <> user.id", None, ["bob"], ["ann"]),
        ("item.id IN (0, '1')", None, ["a", None], ["a"]),
    ],
)
def test_values_by_hand(bundle, where, user, passing, failing):
    items = {str(n): {"x": value} for n, value in enumerate(passing + failing)}
    found = passed(scorer_of(bundle, items), items, where, {"y": user})
    assert found == list(items)[: len(passing)]


def test_a_file_of_items_and_the_last_of_many_values_are_read_too(bundle):
    fields = {
        "Price": Field([None, 19.99, "20"], np.array([0, 1, 2, 1])),
        "tags": Field([["a", "b"], None, "b"], np.array([0, 0, 2, 1])),
    }
    items = AttributeColumns(list("wxyz"), fields)
    assert passed(scorer_of(bundle, items), items, "item.price < 20 AND 'b' IN item.tags") == ["x"]
    items = {"long": {"a": list(range(255)), "z": 1000}, "other": {"z": 999}}
    user = {"a": list(range(255)), "z": 1000}
    assert passed(scorer_of(bundle, items), items, "item.z >= user.z", user) == ["long"]


@pytest.mark.parametrize(
    ("where", "said"),
    [
        ("item.title LIKE 'a%'", "`LIKE` is not supported"),
        ("lower(item.a) = 'x'", "`lower` is not supported"),
        ("__import__('os').system('x')", "is not supported"),
        ("price < 3", "`price` is no attribute"),
        ("itme.price < 3", "`itme` is no attribute"),
        ('item.lang = "en"', "put text in single quotes"),
        ("item.a.b = 1", "`item.a.b` is no attribute"),
        ("item.* = 1", "is no attribute"),
        ("item.a <", "not valid SQL at `<`"),
        ("item.a && item.b", "`&&` is not supported"),
        ("item.a = 'x", "never closed"),
        ("item.a = 1; item.b = 2", "`;` is not supported"),
        ("-- nothing", "one condition"),
        ("DATE(" * 15 + "1" + ")" * 15, "`DATE` is not supported"),
        ("item.a IN (SELECT 1)", "is not supported"),
        ("item.a IN ()", "empty list"),
        ("item.a = NULL", "write IS NULL"),
        ("item.rating <= 'PG'", "`'PG'` is no number"),
        ("item.starts >= 2026-01-01", "`2026-01-01` is a subtraction"),
        ("item.ends > now()", "a rule has no clock"),
        ("coalesce(user.age, 0) > 1", "user.age IS NULL OR"),
        ("item.tags CONTAINS 'sale'", "'sale' IN item.tags"),
        ("item.a < 1e999", "is no number"),
        ("item.a + 1", "is a value"),
        ("(" * 1000 + "item.a" + ")" * 1000, "nested more than"),
        ("NOT " * 900 + "item.a", "nested more than"),
        ("item.a > " + "+".join("1" * 1900), "nested more than"),
        (" OR ".join(["item.a"] * 65), "the limit is 64"),
        (f"item.a = '{'x' * 4000}'", "the limit is 4,000"),
        ("item.title = 'x'", "`title` is declared under [attributes]"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_rule_is_refused_by_its_surface_and_its_part(bundle, where, said):
    with pytest.raises(FreshrankError, match=rf"surfaces\.rail\b.*{re.escape(said)}"):
        load_settings(surfaces={"rail": {"where": where}}, attributes={"title": "text"})
    scorer = Scorer(
        SETTINGS, bundle, Catalogue(1, load_settings(attributes={"title": "text"}).declared)
    )
    with pytest.raises(RuleError, match=f"^where: .*{re.escape(said)}"):
        scorer.check(ListRequest(where=where))


def test_any_soup_of_sql_is_a_rule_or_is_refused(bundle, monkeypatch):
    monkeypatch.setattr(Catalogue, "has_met", lambda *_: True)  # so that no name looks misspelt
    words = (
        "item.a user.b context.c ( ) [ ] , . 1 2.5 1e 'x' = < >= <> + - * / % :: AND OR NOT IN IS "
    )
    words += "NULL TRUE BETWEEN CASE WHEN END SELECT FROM INTERVAL DATE ANY x { } ? : @ -> ||"
    random, scorer, accepted = Random(0), scorer_of(bundle, {"a": {"a": 1}}), 0
    for _ in range(1500):
        parts = oracle.random_condition(random, 1)[0].split()
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(parts) + 1)
            parts[at : at + random.randint(0, 1)] = [random.choice(words.split())]
        try:
            parse(where := " ".join(parts))
        except RuleError:
            continue
        passed(scorer, ["a"], where, {"b": 2})
        accepted += 1
    assert accepted > 20


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"lists": {"max_age": "0s"}}, "lists.max_age: must be at least 1ms"),
        ({"lists": {"max_age": 2}}, "lists.max_age: 2 is not a duration"),
        ({"lists": {"max_per": {"author": 0}}}, "lists.max_per.author"),
        ({"lists": {"max_per": {"item": {"author": 2}}}}, "lists.max_per: give each attribute"),
        ({"lists": {"max_per": {"user.id": 2}}}, "limits only items' attributes"),
        ({"lists": {"repeats_for": "1d"}}, "set max_repeats too"),
        ({"lists": {"context": {}}}, "a table of its own, as [surfaces.shop]"),
        ({"surfaces": {"where": "item.a"}}, "surfaces.where: give each surface a table"),
        ({"surfaces": {"rail": {"context": {"a": {}}}}}, "surfaces.rail.context: give each name"),
        ({"lists": {"maxage": "2d"}}, "did you mean max_age?"),
        ({"surfaces": {"default": {}}}, "go under [lists]"),
        ({"surfaces": {"My Rail": {}}}, "cannot name a surface"),
        ({"surfaces": {"rail": {"objective": {"like": 1}}}}, "surfaces.rail: objective.like"),
        ({"surfaces": {"rail": {"top_k": 1001}}}, "surfaces.rail.top_k"),
        ({"surfaces": {"rail": {"were": "item.a"}}}, "the keys here are where"),
    ],
)
def test_bad_settings_are_refused_by_name(given, said):
    with pytest.raises(FreshrankError, match=re.escape(said)):
        load_settings(**given)


def test_surfaces_are_saved_and_inherit_only_their_size_and_objective(monkeypatch):
    monkeypatch.setenv("FRESHRANK_LISTS__MAX_PER__AUTHOR", "2")
    rail = {"clicked_for": "0s", "max_age": "36h"}
    settings = load_settings(top_k=7, objective={"click": 2}, surfaces={"rail": rail})
    assert from_saved(to_save(settings)) == settings
    assert load_settings(lists={"max_per": {"tags": 3}}).lists.max_per == {"tags": 3}
    default, rail = settings.all_surfaces.values()
    assert (default.max_per, default.max_age) == ({"author": 2}, None)
    assert (rail.max_per, rail.top_k, rail.objective) == ({}, 7, {"click": 2})


def test_settings_import_no_parser_without_a_rule():
    script = """import sys; from freshrank.config import load_settings as load
load(); assert "sqlglot" not in sys.modules
load(lists={"where": "item.a"}); assert "sqlglot" in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_manuals_examples_load():
    manual = (Path(__file__).parents[2] / "docs" / "rules.md").read_text(encoding="utf-8")
    settings = load_settings(**tomllib.loads(re.search(r"```toml\n(.*?)```", manual, re.S)[1]))
    assert settings.lists.reads_user and not settings.surfaces["shop"].reads_user
    examples = re.findall(r"`([^`\n]*item\.[^`\n]* [^`\n]*)`", manual.split("## Age")[0])
    assert len(examples) > 10
    for example in examples:
        parse(example.removeprefix("OR "))
