"""What an operator does to a running deployment, and what goes wrong around it."""

import resource
import shutil
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import polars as pl
import pytest

from freshrank.state.store import Store
from freshrank.state.users.cache import USER_PREFIX
from freshrank.streams.kafka.admin import offset_ranges, trim
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.control import read_control
from tests.simulated_log import simulated_log, totals


def checkpoints(deployment):
    return read_control(deployment.settings).trainer.checkpoints


def learn_and_save(deployment, log, so_far=None):
    deployment.send(log)
    expected = totals(log if so_far is None else so_far)
    deployment.wait_until_learned(*expected)
    deployment.wait_for(lambda: checkpoints(deployment)[-1].impressions == expected[0])


def p_click_for(deployment, user):
    """The served model's mean prediction for a user who has only just dropped in."""
    version = deployment.status().model_version

    def up_to_date():
        deployment.client.dislike(user, "nothing", ts=0, id="resent")
        newest = deque(deployment.client.scores(user, follow=False), maxlen=1)
        return newest and newest[0].model_version >= version and newest[0].items

    items = deployment.wait_for(up_to_date)
    return sum(scored.p_click for scored in items) / len(items)


def test_pause_leaves_examples_waiting_even_across_a_restart(deployment):
    log = simulated_log(600)
    deployment.start()
    learn_and_save(deployment, log[:300])
    assert deployment.command("pause").stdout == "Learning is paused.\n"
    deployment.send(log[300:])
    assert deployment.stop() == 0
    deployment.start()
    deployment.wait_for(lambda: deployment.log().count("Trainer ready") == 2)
    deployment.wait_for(lambda: not deployment.status().lag)
    time.sleep(2)
    status = deployment.status()
    assert (status.paused, status.learned.impressions) == (True, 300)

    assert deployment.command("resume").returncode == 0
    deployment.wait_until_learned(*totals(log))


def test_rollback_undoes_poisoned_labels_on_the_trainer_and_the_workers(deployment):
    log = simulated_log(2500)
    good, poisoned, later = log[:1000], log[1000:2000].with_columns(click=1), log[2000:]
    deployment.start(top_k=60, explore_share=0)
    learn_and_save(deployment, good)
    version, before = checkpoints(deployment)[-1].version, p_click_for(deployment, "first")
    deployment.stop()
    deployment.start(top_k=60, explore_share=0, checkpoint_interval="1h")
    deployment.send(poisoned)
    deployment.wait_until_learned(*totals(pl.concat([good, poisoned], how="vertical_relaxed")))
    assert p_click_for(deployment, "second") > before + 0.2

    assert f"version {version} of" in deployment.command("rollback", "--list").stdout
    assert "no version 9999" in deployment.command("rollback", 9999).stderr
    assert "1,000 impressions learned" in deployment.command("rollback").stdout
    assert p_click_for(deployment, "third") == pytest.approx(before, abs=0.005)

    deployment.kill()  # which must not bring the undone examples back
    deployment.start()
    deployment.send(later)
    status = deployment.wait_until_learned(*totals(pl.concat([good, later])))
    assert status.skipped["rolled_back"] == sum(totals(poisoned))


DIVERGING = """
from freshrank.cli import main
from freshrank.core.training.trainer import Trainer
learn = Trainer.learn
def learn_and_diverge(self, examples):
    learn(self, examples)
    wide = self.bundle.model.tables()["wide"]
    wide.values[:, :, 0], wide.dirty[:] = 1000, 2
Trainer.learn = learn_and_diverge
main()
"""


def test_a_diverged_model_is_held_back_even_across_a_restart_until_a_rollback(deployment):
    log = simulated_log(1500)
    deployment.start()
    learn_and_save(deployment, log[:1000])
    deployment.stop()
    deployment.start(program=("-c", DIVERGING), checkpoint_interval="1h")
    deployment.wait_for(lambda: deployment.log().count("Trainer ready") == 2)
    served = deployment.status().model_version
    deployment.send(log[1000:])
    status = deployment.wait_until_learned(*totals(log))
    assert (status.held, status.model_version) == (True, served)

    deployment.stop()
    deployment.start()
    deployment.wait_for(lambda: deployment.log().count("Trainer ready") == 3)
    assert 0.2 < p_click_for(deployment, "visitor") < 0.9
    assert deployment.status().model_version == served
    assert deployment.command("rollback").returncode == 0
    status = deployment.status()
    assert (status.held, status.model_version) == (False, served + 1)


def test_forget_erases_a_user_from_the_store_the_changelog_and_the_scores(deployment):
    client, topics = deployment.client, deployment.topics
    client.item("b", {})
    for user in ("ann", "bob"):
        client.user(user, {"country": "DE"})
        client.impression(user, ["a"], id="i1")
        client.click(user, "a", impression="i1")
    deployment.start(window="1h")
    deployment.wait_for_list("ann")
    deployment.wait_for(lambda: deployment.status().open_impressions == 2)

    assert deployment.command("forget", "ann").stdout == "Forgot ann.\n"
    deployment.wait_for(lambda: deployment.status().open_impressions == 1)
    status = deployment.status()
    assert (status.users, status.skipped["forgotten"]) == (1, 2)
    for topic in (topics.changelog, topics.scores, topics.users):
        latest = {record.key: record.value for record in read(deployment.settings, topic)}
        held = b" ".join(key + value for key, value in latest.items() if value is not None)
        assert b"bob" in held
        assert b"ann" not in held
    assert {ranking.user for ranking in client.scores(follow=False)} == {"bob"}
    deployment.stop()
    store = Store(deployment.folder / "main" / f"partition-{partition_of('ann', 3)}")
    assert store.get(USER_PREFIX + b"ann") is None
    store.close()


def test_a_standby_takes_over_from_shared_checkpoints_while_the_worker_keeps_scoring(deployment):
    log, shared = simulated_log(900), (deployment.folder / "shared").as_uri()
    deployment.start("worker", role="worker")
    deployment.start("first", role="trainer", checkpoints=shared)
    learn_and_save(deployment, log[:300])
    deployment.start("second", role="trainer", checkpoints=shared)
    deployment.wait_for(lambda: "standing by" in deployment.log("second"))
    version = deployment.status().model_version

    deployment.kill("first")
    shutil.rmtree(deployment.folder / "first")
    deployment.send(log[300:600])
    assert deployment.wait_until_learned(*totals(log[:600])).model_version > version

    assert deployment.stop("second") == 0
    assert p_click_for(deployment, "visitor") > 0
    shutil.rmtree(deployment.folder / "shared")
    deployment.start("third", role="trainer")
    deployment.send(log[600:])
    assert "come back from version" in deployment.wait_until_learned(*totals(log)).notices[0].text


def test_damage_is_repaired_or_named_and_never_resets_the_model(deployment):
    log = simulated_log(900)
    deployment.start()
    learn_and_save(deployment, log[:300])
    learn_and_save(deployment, log[300:600], so_far=log[:600])
    assert "another freshrank process is using" in deployment.failure()
    deployment.stop()

    assert "choose another --state" in deployment.failure(prefix=f"{deployment.topics.prefix}b")

    Path(checkpoints(deployment)[-1].url).write_bytes(b"damaged")
    (deployment.folder / "main" / "partition-0" / "CURRENT").write_bytes(b"damaged")
    deployment.start()
    deployment.send(log[600:])
    deployment.wait_until_learned(*totals(log))
    deployment.stop()
    assert "older checkpoint" in deployment.log()
    assert "Rebuilding from the changelog" in deployment.log()

    for name in checkpoints(deployment):
        Path(name.url).write_bytes(b"damaged")
    deployment.start()
    (notice,) = deployment.wait_for(lambda: deployment.status().notices)
    assert "is damaged" in notice.text
    deployment.wait_until_learned(*totals(log))


@pytest.mark.parametrize(
    ("role", "complaint"), [("worker", "the store in"), ("trainer", "cannot write the checkpoint")]
)
def test_a_full_disk_ends_in_one_message_and_loses_nothing(deployment, role, complaint):
    log = simulated_log(4000, users=2000)
    deployment.start("other", role="trainer" if role == "worker" else "worker")
    deployment.send(log)
    deployment.wait_for(lambda: "ready" in deployment.log("other"))  # the kernels are compiled
    full = subprocess.run(
        [sys.executable, "-m", "freshrank", "run", "--state", deployment.folder / "main"],
        env=deployment.environment(role=role),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert full.returncode == 1
    assert complaint in full.stderr.splitlines()[-1]
    assert "Traceback" not in full.stderr

    deployment.start(role=role)
    deployment.wait_until_learned(*totals(log))


def test_records_that_retention_removed_unread_are_counted(deployment):
    client, place = deployment.client, (deployment.topics.impressions, partition_of("ann", 3))
    client.impression("ann", ["a"])
    deployment.start()
    deployment.wait_until_learned(1)
    deployment.stop()
    for item in "bcd":
        client.impression("ann", [item])
    client.flush()
    trim(deployment.settings, {place: 3})

    deployment.start()
    assert deployment.wait_until_learned(2).skipped["expired"] == 2
    assert "Retention removed offsets 1 to 2" in deployment.log()


def test_trimming_leaves_a_new_worker_all_that_it_needs(deployment):
    log, topics = simulated_log(1600), deployment.topics
    deployment.start()
    for stop in range(400, 1601, 400):
        learn_and_save(deployment, log[stop - 400 : stop], so_far=log[:stop])
    deployment.stop()
    deployment.start()
    deployment.wait_for(lambda: deployment.log().count("Trainer ready") == 2)
    deployment.stop()
    held = offset_ranges(deployment.settings, [(topics.models, 0), (topics.examples, 0)])
    assert all(offsets.start > 0 for offsets in held.values())

    deployment.start("new", role="worker")
    later = log["ts"].max() + 3_600_000  # while the clicked items are still left out
    deployment.client.dislike("u1", "nothing", ts=later)
    ranking = deployment.wait_for_list("u1", as_of=later)
    assert ranking.model_version == deployment.status().model_version
    clicked = log.filter(user="u1", click=1)["item"]
    assert len(ranking.items) == 20
    assert not {scored.item for scored in ranking.items} & set(clicked)
