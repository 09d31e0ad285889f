"""A simulated feed on the real broker, whose clicks fall five windows behind and later catch up.

python -m benchmarks.late_clicks [--model MODEL] [--window 60s]

It runs for 16 windows, with every other setting at its default.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from freshrank.config import load_settings
from freshrank.localkafka.broker import Broker, free_port
from tests import lagging
from tests.deployment import Deployment


def main() -> None:
    defaults, parser = load_settings(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=defaults.model)
    parser.add_argument("--window", default=str(defaults.window))
    parser.add_argument("--per-second", type=int, default=600, help="impressions")
    given = parser.parse_args()
    chosen = {"model": given.model, "window": given.window}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Broker(Path(scratch) / "kafka", free_port()) as broker,
        closing(Deployment(broker.address, "", Path(scratch), defaults.partitions)) as deployment,
    ):
        deployment.common = chosen | {"kafka": broker.address, "http_port": 0}
        deployment.start()
        for role in ("Worker", "Trainer"):
            deployment.wait_for(lambda role=role: f"{role} ready" in deployment.log())
        status, wait_ms, ratios = lagging.run(
            deployment, load_settings(**chosen), given.per_second, rate=0.09
        )
    print(f"{status.learned}, exactly; {sum(status.skipped.values())} skipped")
    print(f"Labels waited up to {wait_ms / 1000:.0f} s beyond the window")
    print(
        f"{len(ratios)} versions: mean p_click / rate from {min(ratios):.2f} to {max(ratios):.2f}"
    )


if __name__ == "__main__":
    main()
