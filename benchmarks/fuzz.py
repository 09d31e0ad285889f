"""The long fuzz run: `python -m benchmarks.fuzz`."""

import argparse
import tempfile
from pathlib import Path

from freshrank.config import load_settings
from freshrank.embedded.shell import Embedded
from tests.fuzzing import fuzz


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    settings = load_settings(window="5s", horizon="1m")
    with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
        outcomes = fuzz(engine, given.records, given.seed)
    print(f"{dict(outcomes)}; no crash, and every weight and score is finite")


if __name__ == "__main__":
    main()
