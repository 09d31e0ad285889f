"""What can be checked without a container engine or a cluster."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import yaml
from typer.main import get_command

from freshrank.cli import app
from freshrank.config import load_settings
from freshrank.localkafka.jars import KAFKA_VERSION
from tests.deploy import files

KUBERNETES = files.DEPLOY / "kubernetes"


def manifests():
    names = files.read_yaml("kubernetes/kustomization.yaml")["resources"]
    return [one for name in names for one in yaml.safe_load_all((KUBERNETES / name).read_text())]


def test_compose_has_no_default_token():
    done = subprocess.run(files.compose_command(), capture_output=True, text=True)
    assert done.returncode and "FRESHRANK_HTTP_TOKEN" in done.stderr


def test_compose_publishes_on_loopback_and_its_workers_share_nothing():
    services = files.services("docker-compose.gpu.yml", FRESHRANK_HTTP_TOKEN="token")
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert [name for name in services if "healthcheck" not in services[name]] == ["feed"]
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"

    worker = services["worker"]
    assert not any("published" in port for port in worker["ports"])
    assert all(volume.get("read_only") or "source" not in volume for volume in worker["volumes"])
    devices = {
        name: one["environment"].get("FRESHRANK_DEVICE")
        for name, one in services.items()
        if "build" in one
    }
    assert devices == {"trainer": "cuda", "worker": None, "feed": None}


def test_compose_gives_two_trainers_a_network_of_their_own_and_one_place_for_checkpoints():
    services = files.services("docker-compose.trainers.yml", FRESHRANK_HTTP_TOKEN="token")
    sharing = [one for one in services.values() if "trainers" in one["networks"]]
    assert sharing == [services["trainer"], services["trainer-2"]]
    first, second = sharing
    assert first["volumes"] == second["volumes"] and first["command"] != second["command"]
    assert not second.get("ports")
    for one in sharing:
        own = one["environment"]
        assert one["networks"]["trainers"]["aliases"] == [own["FRESHRANK_TRAINER_HOST"]]
        assert own["FRESHRANK_TRAINERS"] == "2" and own["FRESHRANK_HTTP_TOKEN"] == "token"


def test_the_manifests_fit_the_kubernetes_schemas():
    for manifest in manifests():
        assert kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_each_pod_has_valid_arguments_and_settings_and_a_service(monkeypatch):
    shutil.copy(KUBERNETES / "freshrank.toml", ".")
    monkeypatch.setenv("FRESHRANK_HTTP_TOKEN", "from-the-secret")
    selectors = [one["spec"]["selector"] for one in manifests() if one["kind"] == "Service"]
    served_by = {}
    for pod in (one["spec"]["template"] for one in manifests() if one["kind"] == "StatefulSet"):
        (container,) = pod["spec"]["containers"]
        name, *arguments = container["args"]
        settings = load_settings(
            **get_command(app).commands[name].make_context(name, arguments).params
        )
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert settings.state.is_relative_to(mounts["state"])
        assert f"WORKDIR {mounts['settings']}\n" in (files.DEPLOY / "Dockerfile").read_text()
        assert settings.http_port == container["ports"][0]["containerPort"]
        labels = pod["metadata"]["labels"].items()
        served_by[settings.role] = sum(selector.items() <= labels for selector in selectors)
    assert served_by == {"trainer": 1, "worker": 2}


def test_the_manifests_name_this_version():
    project = tomllib.loads((files.ROOT / "pyproject.toml").read_text())["project"]
    (image,) = files.read_yaml("kubernetes/kustomization.yaml")["images"]
    assert image["newTag"] == project["version"]


# A sample a minute, in promtool's notation: `0+60x90` starts at 0 and rises by 60, 90 times.
HEALTHY = {
    "up": "1x90",
    "freshrank_status_age_seconds": "1x90",
    "freshrank_partitions": "8x90",
    "freshrank_live_partitions": "8x90",
    "freshrank_live_trainer": "1x90",
    "freshrank_lag_records": "900000-5000x90",  # large, and being drained
    'freshrank_feedback_to_list_seconds_bucket|le="1"': "0+60x90",
    'freshrank_feedback_to_list_seconds_bucket|le="300"': "0+60x90",
    'freshrank_feedback_to_list_seconds_bucket|le="+Inf"': "0+60x90",
    'freshrank_window_to_weights_seconds_bucket|le="1"': "0+60x90",
    'freshrank_window_to_weights_seconds_bucket|le="300"': "0+60x90",
    'freshrank_window_to_weights_seconds_bucket|le="+Inf"': "0+60x90",
    "freshrank_click_outage": "0x90",
    "freshrank_click_fall": "1x90",
    "freshrank_label_wait_seconds": "240x90",
    "freshrank_stalls": "0x90",
    "freshrank_last_notice_timestamp_seconds": "60x90",  # over an hour before the check
    "freshrank_misfits": "0x90",
    "freshrank_held": "0x90",
    'freshrank_arm_state|arm="b",state="serving"': "1x90",
    'freshrank_arm_verdict|arm="b",kind="click"': "0x45 1x45",
    'freshrank_arm_mismatch|arm="b"': "0x90",
    "freshrank_paused": "0x90",
    'freshrank_calibration|head="click"': "1.1x90",
    "freshrank_served_calibration": "0.9x90",
    "freshrank_served_clicks": "800x90",
    "freshrank_drifts_total": "3x90",
    "freshrank_dropped_updates_total": "3x90",
    "freshrank_dead_letters_total": "3x90",
    'freshrank_learned_total|kind="click"': "0+100x90",
    'freshrank_learned_total|kind="impression"': "0+1000x90",
    'freshrank_learned_total|kind="like"': "0+15x90",
    'freshrank_learned_total|kind="share"': "0+1x90",
    'freshrank_calibration|head="like"': "1.3x90",
    'freshrank_calibration|head="share"': "3x90",  # of too few to tell
    'freshrank_feedback_stopped|kind="like"': "0x90",
    'freshrank_skipped_total|reason="too_late"': "0+8x90",
}
TROUBLE = {
    "FreshrankAbsent": ("freshrank_status_age_seconds", "1 stale"),
    "FreshrankProcessDown": ("up", "0x90"),
    "FreshrankKafkaUnreachable": ("freshrank_status_age_seconds", "0+60x90"),
    "FreshrankPartitionsUnserved": ("freshrank_live_partitions", "7x90"),
    "FreshrankNoTrainer": ("freshrank_live_trainer", "0x90"),
    "FreshrankFallingBehind": ("freshrank_lag_records", "0+5000x90"),
    "FreshrankListsStale": ('freshrank_feedback_to_list_seconds_bucket|le="1"', "0+30x90"),
    "FreshrankWeightsStale": ('freshrank_window_to_weights_seconds_bucket|le="1"', "0+30x90"),
    "FreshrankClicksStopped": ("freshrank_click_outage", "1x90"),
    "FreshrankClicksFell": ("freshrank_click_fall", "1x70 0.5x20"),
    "FreshrankFeedbackLate": ("freshrank_label_wait_seconds", "900x90"),
    "FreshrankStalled": ("freshrank_stalls", "1x90"),
    "FreshrankInputsDoNotFit": ("freshrank_misfits", "1x90"),
    "FreshrankNotice": ("freshrank_last_notice_timestamp_seconds", "0x70 4200x20"),
    "FreshrankModelHeld": ("freshrank_held", "1x90"),
    "FreshrankArmFailed": ('freshrank_arm_state|arm="c",state="failed"', "1x90"),
    "FreshrankArmWorse": ('freshrank_arm_verdict|arm="b",kind="click"', "0x45 -1x45"),
    "FreshrankArmMismatch": ('freshrank_arm_mismatch|arm="b"', "1x90"),
    "FreshrankPaused": ("freshrank_paused", "1x90"),
    "FreshrankMiscalibrated": ('freshrank_calibration|head="click"', "0.75x90"),
    "FreshrankListsMiscalibrated": ("freshrank_served_calibration", "2.2x90"),
    "FreshrankFeedbackMiscalibrated": ('freshrank_calibration|head="like"', "0.6x90"),
    "FreshrankFeedbackStopped": ('freshrank_feedback_stopped|kind="like"', "1x90"),
    "FreshrankLossRose": ("freshrank_drifts_total", "0x75 1x15"),
    "FreshrankUpdatesDropped": ("freshrank_dropped_updates_total", "0x75 1x15"),
    "FreshrankDeadLetters": ("freshrank_dead_letters_total", "0+1x90"),
    "FreshrankFeedbackUnjoined": ('freshrank_skipped_total|reason="too_late"', "0+12x90"),
}


def test_each_alert_fires_alone_on_its_trouble_and_none_when_healthy():
    def case(changes, firing):
        inputs = [
            {"series": f'{name}{{job="freshrank",instance="{instance}",{label}}}', "values": values}
            for series, values in (HEALTHY | changes).items()
            for name, _, label in [series.partition("|")]
            for instance in ("trainer", "worker")
        ]
        check = {
            "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "80m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
        }
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    assert TROUBLE.keys() == files.alerts().keys()
    cases = [case({}, []), *(case(dict([TROUBLE[name]]), [name]) for name in TROUBLE)]
    suite = {
        "rule_files": [str(files.DEPLOY / "alerts.yml")],
        "evaluation_interval": "5m",
        "tests": cases,
    }
    Path("cases.yml").write_text(yaml.safe_dump(suite))
    assert "SUCCESS" in files.output_of(files.tool("promtool"), "test", "rules", "cases.yml")
