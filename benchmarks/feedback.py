"""One model with several kinds of feedback, on KuaiRand in $FRESHRANK_DATA.

python benchmarks/feedback.py [MODEL ...]

Each row is predicted before it is learned. With no MODEL it runs the default one.
"""

import os
import sys
import time
from pathlib import Path

from freshrank import Learner
from freshrank.config.presets import DEFAULT_MODEL

KINDS = {"like": {}, "long_view": {}, "profile_enter": {}, "watch_ms": {"value": True}}


def main() -> None:
    if "FRESHRANK_DATA" not in os.environ:
        sys.exit("Set FRESHRANK_DATA to the folder that holds kuairand/.")
    folder = Path(os.environ["FRESHRANK_DATA"], "kuairand")
    for model in sys.argv[1:] or [DEFAULT_MODEL]:
        with Learner(model=model, feedback=KINDS, window="10s", learned_retrieval=False) as learner:
            started = time.process_time()
            figures = learner.learn(
                folder / "all_actions.csv.gz",
                items=folder / "items.csv",
                users=folder / "users.csv",
            )
            seconds = time.process_time() - started
        print(f"{model}: {figures.rows / seconds:,.0f} rows a CPU second, reading included")
        watch = figures.feedback["watch_ms"]
        for name, own in {"click": figures.click, **figures.feedback}.items():
            if own is not watch:
                print(
                    f"  {name:14}AUC {own.auc:.4f}  log-loss {own.log_loss:.4f}  "
                    f"mean p / rate {own.mean_p / own.rate:.3f}"
                )
        print(
            f"  {'watch_ms':14}R² {watch.r2:.4f}  mean {watch.mean_predicted:,.0f} against "
            f"{watch.mean:,.0f}: {watch.mean_predicted / watch.mean - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
