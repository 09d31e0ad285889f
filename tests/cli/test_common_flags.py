import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from freshrank.cli import app
from freshrank.config import load_settings
from tests.simulated_log import simulated_log


def freshrank(*arguments, **variables):
    command = [sys.executable, "-m", "freshrank", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = freshrank("--version")
    assert (done.returncode, done.stdout) == (0, f"freshrank {project['version']}\n")


def test_every_command_takes_config():
    for name, command in get_command(app).commands.items():
        assert any("--config" in flag.opts for flag in command.params), name


@pytest.mark.parametrize(
    ("arguments", "variable", "read"),
    [
        ("run", "", "freshrank"),
        ("run", "a.toml", "a"),
        ("run --config b.toml", "a.toml", "b"),
        ("--config b.toml run", "a.toml", "b"),
    ],
)
def test_one_file_is_read_and_the_flag_wins(arguments, variable, read):
    for name in ("freshrank", "a", "b"):
        Path(f"{name}.toml").write_text(f"in_{name} = 1")
    complaint = freshrank(*arguments.split(), FRESHRANK_CONFIG=variable).stderr
    assert complaint.count("no such setting") == 1
    assert f"in_{read}: no such setting" in complaint


def test_a_named_file_must_exist_and_init_writes_it(monkeypatch):
    done = freshrank("status", "--config", "mine.toml")
    assert done.returncode == 1
    assert f"cannot read {Path('mine.toml').absolute()}: No such file" in done.stderr

    assert freshrank("init", "--config", "mine.toml").returncode == 0
    assert not Path("freshrank.toml").exists()
    Path("mine.toml").write_text(Path("mine.toml").read_text().replace("#top_k = 20", "top_k = 3"))
    monkeypatch.setenv("FRESHRANK_CONFIG", "mine.toml")
    assert load_settings().top_k == 3


def test_replay_does_not_overwrite_the_named_file():
    simulated_log(10).write_csv("log.csv")
    Path("mine.toml").touch()
    done = freshrank("replay", "log.csv", "--config", "mine.toml", "--report", "mine.toml")
    assert "would be overwritten" in done.stderr
