"""What dislikes are worth on the SIMULATED feed, whose users react to the lists they are served.

    python benchmarks/closed_loop.py [--model dfn] [--seeds 5] [--rounds 100] [--visitors 50]

Each seed runs twice. In the second run users dislike as before, but freshrank is not told.
"""

import argparse
from dataclasses import replace

import numpy as np

from freshrank.config import Settings, load_settings
from freshrank.demo.loop import InProcess, in_process, play
from freshrank.demo.simulation import Activity, Feed


def rates(settings: Settings, rounds: int, visitors: int, *, told: bool) -> np.ndarray:
    """Clicks and dislikes per shown item, over the second half of the run."""
    with in_process(settings) as service:
        if not told:
            withhold_dislikes(service)
        played = np.array(list(play(Feed(settings.seed), service, rounds, visitors)))
    shown, *feedback = played[rounds // 2 :].sum(0)
    return np.array(feedback) / shown


def withhold_dislikes(service: InProcess) -> None:
    deliver = service.deliver

    def without_dislikes(activity: Activity, until_ms: int) -> None:
        deliver(replace(activity, dislikes=[]), until_ms)

    service.deliver = without_dislikes  # type: ignore[method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--visitors", type=int, default=50)
    args = parser.parse_args()
    row = "{:6}{:12.4f}{:10.4f}{:14.4f}{:10.4f}".format
    print("seed   told: clicks  dislikes  untold: clicks  dislikes")
    runs = []
    for seed in range(args.seeds):
        settings = load_settings(model=args.model, seed=seed)
        runs.append([rates(settings, args.rounds, args.visitors, told=t) for t in (True, False)])
        print(row(str(seed), *np.ravel(runs[-1])), flush=True)
    told, untold = np.mean(runs, axis=0)
    print(row("mean", *told, *untold))
    print("Using dislikes: {:+.1%} clicks, {:+.1%} dislikes".format(*(told / untold - 1)))


if __name__ == "__main__":
    main()
