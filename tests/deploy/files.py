"""The deployment files, and the outside tools that check them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def tool(name):
    return shutil.which(name) or pytest.skip(f"DEPLOYMENT NOT CHECKED: {name} is not installed")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_command(*overrides):
    """`config`, blind to any .env file."""
    plugin = ["docker", "compose"]
    command = plugin
    if not shutil.which("docker") or subprocess.run(plugin, capture_output=True).returncode:
        command = [tool("docker-compose")]
    files = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *overrides)]
    return [*command, f"--env-file={os.devnull}", *files, "config", "--format=json"]


def services(*overrides, **variables):
    """As Compose itself resolves them."""
    text = output_of(*compose_command(*overrides), env=os.environ | variables)
    return json.loads(text)["services"]


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def alerts():
    rules = [rule for group in read_yaml("alerts.yml")["groups"] for rule in group["rules"]]
    return {rule["alert"]: rule for rule in rules}


def dashboard_queries():
    """With Grafana's variables filled in."""
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    return [
        target["expr"].replace("$job", "freshrank").replace("$__rate_interval", "5m")
        for panel in panels
        for target in panel["targets"]
    ]
