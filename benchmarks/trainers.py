"""Several trainers on one model, with real Gloo processes and no broker.

    FRESHRANK_DATA=... python -m benchmarks.trainers kuairand movielens feed

A log is joined once, and its users are dealt into 8 partitions. Then 1, 2 and 4 trainers learn the
same examples, in batches as large as a backlog's. Each process's CPU time is taken from when it
has the model until all is learned. `feed` and `single` are simulated.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.real_logs import read_folder
from benchmarks.rounds import print_rows
from benchmarks.traffic import Traffic
from freshrank.config import Settings, load_settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.sharing.follower import Follower
from freshrank.core.sharing.group import Meeting, Ticket
from freshrank.core.sharing.leader import Leader
from freshrank.core.training.backlog import MAX_RELEASED
from freshrank.models.unirec.inputs import Histories
from freshrank.schema.events import NEVER
from freshrank.schema.examples import Examples, Step
from freshrank.state.items.catalogue import Catalogue
from tests.sharing import HOST, joined

TIMEOUT_S, CLICKS_TRIED = 120, 400
SIMULATED = {
    "feed": Traffic(160_000, 1000, 20_000, 8000, click_rate=0.05, slate=10),
    "single": Traffic(160_000, 10_000, 20_000, 8000),
}


def follow(settings: Settings, catalogue: Catalogue, invitations, times) -> None:
    follower, marks = Follower(settings, catalogue), []
    group = Ticket(invitations.get(), TIMEOUT_S).join(HOST)
    follower.follow(group, lambda: marks.append(time.process_time()) or True)
    times.put(marks[-1] - marks[0])


def lead(
    settings: Settings, catalogue: Catalogue, examples: list[Examples], invitations, out
) -> None:
    leader = Leader(settings, catalogue)
    leader.decide_split(0)
    if settings.trainers > 1:
        meeting = Meeting(leader.terms(), HOST, settings.trainers, TIMEOUT_S)
        for _ in range(settings.trainers - 1):
            invitations.put(meeting.invitation)
        leader.lead(meeting.begin())
    spent, found = np.zeros(2), []
    for batch in examples:
        found += retrieved(leader.bundle, batch)
        spent -= time.process_time(), time.monotonic()
        leader.learn(batch)
        while batch is examples[-1] and leader.wait(NEVER):
            pass
        spent += time.process_time(), time.monotonic()
    leader.dismiss()
    tally, recall = leader.tally, np.mean(found or np.nan)
    out.put((tally.learned.impressions, tally.summed_log_loss / tally.predictions, recall, *spent))


def retrieved(bundle: ModelBundle, batch: Examples) -> list[bool]:
    """For some clicks that are yet to be learned, whether UniRec alone has each in its top 20."""
    unirec, items = bundle.unirec, bundle.items
    if not unirec or not len(live := np.flatnonzero(items.table.keys)):
        return []
    clicks = batch.steps[batch.steps["kind"] == Step.CLICKED]
    clicks = clicks[:: len(clicks) // CLICKS_TRIED + 1]
    scores = unirec.queries(Histories.of(batch.views, clicks["view_row"]))
    scores = scores @ unirec.vectors.on_host()[live].T
    scores += np.log(unirec.prior().chances(items.trend_levels(live)))
    best = items.keys(live[np.argpartition(-scores, 20, axis=1)[:, :20]])
    return (best == clicks["item"][:, None]).any(1).tolist()


def run(settings: Settings, catalogue: Catalogue, examples: list[Examples]) -> tuple:
    """The impressions learned, the log-loss, the recall, the wall time and each one's CPU time."""
    forking = multiprocessing.get_context("fork")  # so that all begin with the kernels loaded
    invitations, times, out = (forking.Queue() for _ in range(3))
    followers = [(follow, settings, catalogue, invitations, times)] * (settings.trainers - 1)
    jobs = [(lead, settings, catalogue, examples, invitations, out), *followers]
    processes = [forking.Process(target=job, args=given) for job, *given in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    learned, loss, recall, cpu_s, wall_s = out.get()
    return learned, loss, recall, wall_s, [cpu_s, *(times.get() for _ in followers)]


def compare(name: str, settings: Settings, counts: list[int], folder: Path) -> list[list[str]]:
    data = SIMULATED[name].write(folder / "log") if name in SIMULATED else None
    files = read_folder(data or Path(os.environ["FRESHRANK_DATA"]) / name)
    catalogue, whole = joined(settings, files, folder / "users")
    examples = [
        whole.between(at, at + MAX_RELEASED) for at in range(0, len(whole.steps), MAX_RELEASED)
    ]
    Leader(settings, catalogue).learn(examples[0].between(0, 3000))
    rows, first = [], None
    for count in counts:
        own = settings.model_copy(update={"trainers": count})
        learned, loss, recall, wall_s, cpu_s = run(own, catalogue, examples)
        first = first or (cpu_s[0], wall_s)
        shares = ", ".join(f"{one / first[0]:.0%}" for one in cpu_s)
        figures = f"{learned:,}", f"{loss:.4f}", f"{recall:.3f}", f"{cpu_s[0]:.1f}", shares
        rows.append([f"{name}, {count}", *figures, f"{first[1] / wall_s:.2f}"])
        print(*rows[-1], sep="; ", file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", choices=["kuairand", "movielens", *SIMULATED])
    parser.add_argument("--trainers", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--model", default=load_settings().model)
    parser.add_argument("--no-unirec", action="store_true")
    given = parser.parse_args()
    settings = load_settings(
        model=given.model, learned_retrieval=not given.no_unirec, window="10s", device="cpu"
    )
    header = ["Trainers", "Learned", "Log-loss", "UniRec's recall@20"]
    header += ["Leader's CPU s", "CPU of each", "Times as fast"]
    for name in given.logs:
        with tempfile.TemporaryDirectory() as scratch:
            print_rows(header, compare(name, settings, given.trainers, Path(scratch)))


if __name__ == "__main__":
    main()
