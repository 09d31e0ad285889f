"""Today's speed beside the released commit's, through the interfaces that users call.

    python -m benchmarks.release [replay] [kafka] [compile] [--rounds 2]

`replay` gives events per CPU second of the command, without imports and compilation. `kafka` gives
events a second from the topics to published weights, as `benchmarks.throughput` does. `compile`
gives the CPU time that an empty cache adds to the demo. `benchmarks.interfaces` has the others.

The traffic is simulated. The release knows only clicks and dislikes, so it is not sent the feed's
likes, shares and watch times. Today's code learns those too, and they do not count as events.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import cluster
from benchmarks.rounds import print_rows
from benchmarks.throughput import MODELS, drain
from benchmarks.traffic import FEED, Traffic, as_variables, settings_for
from tests import released

# Each user has about 50 impressions, so that most histories are full.
_LONG = Traffic(120_000, user_count=2400, item_count=20_000)
CASES = {
    "`ftrl`": ("ftrl", Traffic(500_000)),
    "`wide-deep`": ("wide-deep", Traffic(300_000)),
    "The default models": ("dfn+unirec", Traffic(120_000)),
    "The default models, slates of ten": ("dfn+unirec", Traffic(120_000, slate=10)),
    "The default models, long histories": ("dfn+unirec", _LONG),
    "The default models, a feed": ("dfn+unirec", FEED),
    "The default models, a feed with only clicks and dislikes": (
        "dfn+unirec",
        replace(FEED, has_actions=False),
    ),
}
ROLES = ["worker", "trainer"]
_TIMED_REPLAY = """
import time
from freshrank.cli import app

for folder in sys.argv[1:]:
    started = time.process_time()
    files = [f"{folder}/log.csv", *(f"--{one}={folder}/{one}.csv" for one in ("items", "users"))]
    app(["replay", *files, "--window", "10s", "--json"], standalone_mode=False)
print(time.process_time() - started)
"""

Figures = Iterator[tuple[str, float]]


def case_for(tree: Path, name: str) -> tuple[str, Traffic]:
    model, traffic = CASES[name]
    return model, traffic if tree == released.ROOT else replace(traffic, has_actions=False)


def replays(tree: Path, scratch: Path, cases: list[str]) -> Figures:
    for name in cases:
        model, traffic = case_for(tree, name)
        given = as_variables(MODELS[model] | settings_for(traffic))
        settings = {f"FRESHRANK_{key.upper()}": value for key, value in given.items()}
        warm_up = Traffic(5000, 500, 500, 50, has_actions=traffic.has_actions)
        folders = warm_up.write(scratch / "warm-up"), traffic.write(scratch / "traffic")
        printed = released.run(tree, *folders, code=_TIMED_REPLAY, env=os.environ | settings)
        name = name.replace("The default models", "`dfn`")  # a replay leaves UniRec out
        *_, figures, spent_s = printed.splitlines()
        yield f"{name}: events per CPU second", sum(traffic.counts) / float(spent_s)
        yield f"{name}: log-loss", json.loads(figures)["click"]["log_loss"]


def drains(tree: Path, _: Path, cases: list[str]) -> Figures:
    """Versions come seconds apart in a backlog, so a run must be long, and must end early."""
    with cluster.local_broker() as address:
        for name in cases:
            model, traffic = case_for(tree, name)
            events = 2 * traffic.impressions
            longer = replace(traffic, impressions=int(1.2 * events / (1 + traffic.click_rate)))
            settings, details = MODELS[model] | {"window": "10s"}, defaultdict(list)
            rate = drain(address, longer, events, ROLES, settings, details, released.program(tree))
            yield f"{name}: events a second", rate
            yield f"{name}: the trainer's CPU µs an event", details["CPU µs an event, trainer"][0]


def compiles(tree: Path, scratch: Path, _: list[str]) -> Figures:
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        spent_s = []
        for _run in ("cold", "warm"):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            released.run(tree, "demo", "--no-serve", env=os.environ | {"NUMBA_CACHE_DIR": cache})
            spent_s.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))
    yield "The first demo: CPU seconds of compiling", spent_s[0] - spent_s[1]
    yield "A later demo: CPU seconds", spent_s[1]


PARTS = {"replay": replays, "kafka": drains, "compile": compiles}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)), help="from 0")
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    trees, cases = (released.check_out(), released.ROOT), [list(CASES)[n] for n in given.cases]
    for part in given.parts:
        found: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
        with tempfile.TemporaryDirectory() as scratch:
            for tree in trees * given.rounds:
                for name, figure in PARTS[part](tree, Path(scratch), cases):
                    found[name][tree].append(figure)
                    print(f"{tree.name}: {name} {figure:.4f}", file=sys.stderr)
        rows = []
        for name, own in found.items():
            then, now = (statistics.median(own[tree]) for tree in trees)
            shown = [f"{one:,.{0 if one > 1000 else 2 if one > 1 else 4}f}" for one in (then, now)]
            rows.append([name, *shown, f"{now / then:.2f}"])
        print_rows([part, "0.1.0", "Now", "Ratio"], rows)


if __name__ == "__main__":
    main()
