"""What keeps a process small, judged by pages and bytes and never by time."""

import json
import os
import platform
import subprocess
import sys

import pytest

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")


def output_of(script, **variables):
    tuning = "MALLOC_", "GLIBC_TUNABLES"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", script], env=plain | variables)
    )


def test_native_topics_need_no_polars_and_a_worker_no_river():
    script = "import json, sys, freshrank.streams.app; print(json.dumps([*sys.modules]))"
    assert not {"polars", "river", "scipy.stats"} & set(output_of(script))
