"""Late feedback at the default window, beside a window that is long enough for it.

FRESHRANK_DATA=... python -m benchmarks.late_labels [MODEL ...]
"""

import os
import sys
from pathlib import Path
from typing import get_args

from benchmarks.real_logs import read_folder
from freshrank.config import load_settings
from freshrank.config.models import ModelName
from freshrank.replay.run import replay


def main() -> None:
    if "FRESHRANK_DATA" not in os.environ:
        sys.exit("Set FRESHRANK_DATA to the folder that holds kuairand/ and movielens/.")
    print("All feedback comes after 5m. Click log-loss, and mean p_click over the click rate:")
    print(f"{'':22}{'default window':>18}{'--window 5m':>18}")
    for name in ("kuairand", "movielens"):
        files = read_folder(Path(os.environ["FRESHRANK_DATA"], name))
        for model in sys.argv[1:] or get_args(ModelName):
            line = f"{name:11}{model:11}"
            for window in (None, "5m"):
                settings = load_settings(model=model, feedback_delay="5m", window=window)
                click = replay(settings, *files).click
                line += f"{click.log_loss:11.4f}{click.mean_p / click.rate:7.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
