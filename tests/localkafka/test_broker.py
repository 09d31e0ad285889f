import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from freshrank.client import Client
from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.localkafka.broker import Broker, free_port
from freshrank.localkafka.jars import check_tools, fetch_jars, find_java, jar_folder
from freshrank.streams.kafka.reading import read
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("kafka_tools")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No jars, and only the programs that a test puts in the folder returned."""
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "bin"


def test_records_survive_a_restart_and_a_crash_is_reported(tmp_path):
    broker = Broker(tmp_path / "a folder, with Ünïcode", free_port())
    settings = Settings(kafka=broker.address, partitions=1)
    with broker:
        with Client(settings) as client:
            client.click("ann", "a")
        threading.Timer(0.2, broker.stop).start()
        broker.wait()
    assert not listening(broker.port)

    with broker:
        assert [record.key for record in read(settings, "clicks")] == [b"ann"]
        os.kill(broker._jvm.pid, signal.SIGKILL)
        with pytest.raises(FreshrankError, match="stopped with status -9"):
            broker.wait()


def test_the_jvm_does_not_outlive_a_killed_parent(tmp_path):
    port = free_port()
    code = (
        "import pathlib; from freshrank.localkafka.broker import Broker;"
        f"broker = Broker(pathlib.Path('data'), {port}); broker.start();"
        "print('up', flush=True); broker.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"up\n"
            assert listening(port)
        finally:
            parent.kill()
    eventually(lambda: not listening(port), patience_s=30)


def test_a_taken_port_is_named(broker, tmp_path):
    with pytest.raises(FreshrankError, match=f"{broker.address}: address already in use"):
        Broker(tmp_path, broker.port).start()


def test_a_data_folder_in_use_is_refused(broker):
    with pytest.raises(FreshrankError, match="another broker is using"):
        Broker(broker.data, free_port()).start()


def test_a_file_is_no_data_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FreshrankError, match="cannot keep the broker's data"):
        Broker(tmp_path / "file", free_port()).start()


def test_a_death_at_start_quotes_the_log(tmp_path):
    (tmp_path / "topics").mkdir()
    (tmp_path / "topics" / "meta.properties").write_text("version=banana")
    with pytest.raises(FreshrankError, match=r"(?s)died while starting.*banana"):
        Broker(tmp_path, free_port()).start()


def test_missing_java_is_named(bare_machine):
    with pytest.raises(FreshrankError, match="Java 17 or newer, and none was found"):
        check_tools()


@pytest.mark.parametrize(("banner", "major"), [("1.8.0_402", 8), ("11.0.22", 11)])
def test_an_old_java_is_named(bare_machine, banner, major):
    script(bare_machine / "java", f"echo 'openjdk version \"{banner}\"' >&2")
    with pytest.raises(FreshrankError, match=f"is Java {major};"):
        find_java()


def test_missing_maven_is_named(bare_machine):
    script(bare_machine / "java", "echo 'openjdk version \"21\" 2023-09-19' >&2")
    with pytest.raises(FreshrankError, match="Maven is needed"):
        check_tools()


def test_a_failed_download_is_quoted_and_leaves_no_half_cache(bare_machine):
    script(bare_machine / "mvn", "/bin/mkdir jars; echo '[ERROR] Connection reset'; exit 1")
    with pytest.raises(FreshrankError, match="Connection reset"):
        fetch_jars()
    assert not jar_folder().exists()
