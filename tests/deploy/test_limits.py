"""What the containers may write, and the memory and the machines that an install asks for."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy import files
from tests.deploy.container import USER, Container

STATE = "/var/lib/freshrank"
PROBE = """
import json, logging, os, pathlib, sys
import freshrank
logging.basicConfig(level=logging.INFO)
from freshrank.streams.kafka.batch_partitioning import partitions_of
partitions_of([b"ann"], 8)
root = pathlib.Path(sys.argv[1])
places = [*root.glob("**/"), pathlib.Path(freshrank.__file__).parent, "/tmp", "/", sys.prefix]
print(json.dumps({
    "user": os.geteuid(),
    "writable": [str(place) for place in places if os.access(place, os.W_OK)],
    "kernels": [str(file.parent) for file in root.rglob("*.numba")],
}))
"""


@pytest.mark.parametrize("name", ["feed", "trainer", "worker"])
def test_on_another_cpu_a_service_compiles_into_its_own_tmp_and_says_so(name, tmp_path):
    container = Container(files.services(FRESHRANK_HTTP_TOKEN="token")[name], tmp_path / name)
    how = container.confined([sys.executable, "-c", PROBE, container.root], compiled=False)
    done = subprocess.run(**how, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Compiling kernels") == 1

    seen, scratch = json.loads(done.stdout), container.here("/tmp")
    assert seen["user"] == int(USER)
    volumes = [Path(one) for one in seen["writable"] if not Path(one).is_relative_to(scratch)]
    assert volumes == ([] if name == "feed" else [container.here(STATE)])
    assert set(seen["kernels"]) == {f"{scratch}/cache/freshrank/kernels"}


@pytest.mark.parametrize(("column", "role"), [(0, "worker"), (1, "trainer")])
def test_a_pod_asks_for_the_most_memory_that_was_measured(column, role):
    page = (files.ROOT / "docs" / "benchmarks.md").read_text()
    peaks = re.findall(r"peaks of ([\d,]+) MB in the worker and ([\d,]+) MB", page)
    peak_mb = max(int(row[column].replace(",", "")) for row in peaks)
    pod = next(yaml.safe_load_all((files.DEPLOY / "kubernetes" / f"{role}.yaml").read_text()))
    (container,) = pod["spec"]["template"]["spec"]["containers"]
    assert int(container["resources"]["requests"]["memory"].removesuffix("Gi")) * 1024 >= peak_mb


MACHINE = """#!{python}
import platform, sys
sys.version_info = {version}
platform.machine = lambda: {machine!r}
platform.libc_ver = lambda: ("glibc" if {glibc!r} else "", {glibc!r})
platform.mac_ver = lambda: ({macos!r}, (), "")
if sys.argv[1] == "-m":
    sys.exit("it went on to install")
exec(sys.argv[2])
"""


@pytest.mark.parametrize(
    ("version", "machine", "glibc", "macos", "said"),
    [
        ((3, 11, 0), "x86_64", "2.28", "", "went on"),
        ((3, 14, 9), "aarch64", "2.41", "", "went on"),
        ((3, 12, 0), "arm64", "", "14.0", "went on"),
        ((3, 10, 9), "x86_64", "2.36", "", "Python 3.11 to 3.14"),
        ((3, 15, 0), "x86_64", "2.36", "", "Python 3.11 to 3.14"),
        ((3, 12, 0), "x86_64", "2.17", "", "glibc 2.28"),
        ((3, 12, 0), "x86_64", "", "", "glibc 2.28"),
        ((3, 12, 0), "x86_64", "", "15.1", "Apple silicon"),
        ((3, 12, 0), "arm64", "", "13.6", "macOS 14"),
    ],
)
def test_make_refuses_a_simulated_machine_without_wheels(version, machine, glibc, macos, said):
    python = Path("python").absolute()
    python.write_text(
        MACHINE.format(
            python=sys.executable, version=version, machine=machine, glibc=glibc, macos=macos
        )
    )
    python.chmod(0o755)
    command = [
        files.tool("make"),
        "-f",
        files.ROOT / "Makefile",
        f"PYTHON={python}",
        ".venv/bin/uv",
    ]
    assert said in subprocess.run(command, capture_output=True, text=True).stderr
