"""Times each call of a `Learner` with the default models, and River's nearest equivalents."""

import tempfile
import time
from collections.abc import Callable

from river import linear_model, optim

from benchmarks.interfaces.timing import Figures, cpu_us_each, median_ms
from benchmarks.traffic import Traffic
from freshrank import Learner

_SLATES = 2000
_FRAME, _ONE_SLATE = "`learn`: CPU µs a row", "A slate and a click, learned at once, ms"
_RANK = "`rank`, {} items, ms"


def figures(traffic: Traffic, **settings: object) -> Figures:
    log, users = traffic.log, traffic.user_count
    now = [log["ts"].max() + 60_000]

    def slate(number: int, count: int = 10) -> list[int]:
        return [(number * 101 + at) % traffic.item_count for at in range(count)]

    def send(number: int) -> None:
        now[0] += 1000
        learner.impression(number % users, slate(number), ts=now[0])
        learner.click(number % users, slate(number)[0], ts=now[0])

    def send_and_advance(number: int) -> None:
        send(number)
        learner.advance(now[0] + 999)

    with Learner(window="500ms", **settings) as warm_up:  # which loads the kernels
        warm_up.learn(log.head(2000))
    yield "Open and close, ms", median_ms(lambda _: Learner(**settings).close())
    with Learner(window="500ms", feedback_delay="100ms", **settings) as learner:
        tables = {"items": traffic.items, "users": traffic.users}
        yield _FRAME, cpu_us_each(len(log), lambda: learner.learn(log, **tables))
        spent_us = cpu_us_each(2 * _SLATES, lambda: [send(n) for n in range(_SLATES)])
        yield "`impression` or `click`, CPU µs", spent_us
        yield "`advance`: CPU µs a shown item", cpu_us_each(10 * _SLATES, learner.advance)
        clicked = log.filter(click=1)["item"]
        calls: dict[str, Callable[[int], object]] = {
            _ONE_SLATE: send_and_advance,
            _RANK.format(10): lambda n: learner.rank(n % users, slate(n)),
            _RANK.format(100): lambda n: learner.rank(n % users, slate(n, 100)),
            "`recommend`, ms": lambda n: learner.recommend(n % users),
            "A new item, then `recommend`, ms": lambda n: (
                learner.item(f"new-{n}", {"author": n}),
                learner.recommend(n % users),
            ),
            "A slate and a click, then `recommend`, ms": lambda n: (
                send_and_advance(n),
                learner.recommend(n % users),
            ),
            "`similar`, ms": lambda n: learner.similar(clicked[n % len(clicked)]),
            "`status`, ms": lambda _: learner.status(),
            "`published`, ms": lambda n: learner.published(n % users),
        }
        if learner.settings.learned_retrieval:
            calls["`item_vectors`, ms"] = lambda _: learner.item_vectors()
        yield from ((name, median_ms(call)) for name, call in calls.items())
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            learner.save(folder)
            yield "`save`, ms", 1000 * (time.perf_counter() - started)
            started = time.perf_counter()
            Learner.load(folder).close()
            yield "`load`, ms", 1000 * (time.perf_counter() - started)


def river_figures(traffic: Traffic) -> Figures:
    """A logistic regression on ready-made tokens. It joins nothing, and keeps no histories."""
    model = linear_model.LogisticRegression(optim.FTRLProximal())
    items, users = (
        [{f"{name}={value}": 1 for name, value in row.items()} for row in own.iter_rows(named=True)]
        for own in (traffic.items.drop("duration_ms"), traffic.users)
    )
    rows = traffic.log.head(20_000).select("user", "item", "click").rows()

    def learn(some: list[tuple[int, int, int]]) -> None:
        for user, item, click in some:
            model.predict_proba_one(features := users[user] | items[item])
            model.learn_one(features, click)

    def rank(number: int, count: int) -> None:
        user = users[number % len(users)]
        some = (items[(number * 101 + at) % len(items)] for at in range(count))
        sorted(model.predict_proba_one(user | item)[True] for item in some)

    yield _FRAME, cpu_us_each(len(rows), lambda: learn(rows))
    yield _ONE_SLATE, median_ms(lambda n: learn(rows[n : n + 10]))
    for count in (10, 100):
        yield _RANK.format(count), median_ms(lambda n, count=count: rank(n, count))
