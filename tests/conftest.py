"""Fixtures for the real broker and the real logs, and the rule that CI skips nothing."""

import gc
import os
import shutil
import uuid
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import hypothesis
import pytest

from freshrank.errors import FreshrankError
from freshrank.localkafka.broker import Broker, free_port
from freshrank.localkafka.jars import check_tools
from tests.deployment import Deployment
from tests.guarded import GuardedBroker
from tests.secure import SecureBroker

IN_CI = os.environ.get("CI", "").lower() in ("true", "1")
# Resolved now, because every test runs in a folder of its own.
REAL_LOGS = Path(folder).resolve() if (folder := os.environ.get("FRESHRANK_DATA")) else None

# For the processes that tests start: each copy of OpenBLAS would spin a thread as it is loaded.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # and so would torch, after each operation

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=50,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish() -> None:
    """Or each full collection would walk all of torch, Numba and the collected tests."""
    gc.collect()
    gc.freeze()


def _fail_if_skipped_in_ci(report: pytest.TestReport | pytest.CollectReport) -> None:
    if IN_CI and report.skipped and isinstance(report.longrepr, tuple):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure in CI. {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    _fail_if_skipped_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    _fail_if_skipped_in_ci(report)
    return report


@pytest.fixture(autouse=True)
def _no_developer_settings(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    for name in list(os.environ):
        if name.upper().startswith("FRESHRANK_") and name != "FRESHRANK_DATA":
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)  # away from any freshrank.toml


@pytest.fixture(scope="session")
def kafka_tools() -> None:
    """For tests that start a broker of their own."""
    try:
        check_tools()
    except FreshrankError as error:
        pytest.skip(f"NOT TESTED ON KAFKA: {error}")


@pytest.fixture(scope="session")
def _secure_side(tmp_path_factory: pytest.TempPathFactory) -> SecureBroker:
    return SecureBroker(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def broker(
    kafka_tools: None, _secure_side: SecureBroker, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Broker]:
    """One real Kafka for the whole run; `prefix` keeps the tests apart on it."""
    with Broker(tmp_path_factory.mktemp("kafka"), free_port(), _secure_side.listeners) as running:
        yield running


@pytest.fixture(scope="session")
def secure_broker(broker: Broker, _secure_side: SecureBroker) -> SecureBroker:
    """The same Kafka, by its SASL_SSL listener."""
    return _secure_side


@pytest.fixture(scope="module")
def guarded(kafka_tools: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[GuardedBroker]:
    """Another Kafka, with OAuth logins and its authorizer on."""
    with GuardedBroker(tmp_path_factory.mktemp("guarded")) as running:
        yield running


@pytest.fixture(scope="module")
def chromium(tmp_path_factory: pytest.TempPathFactory) -> list[str]:
    """The command for a headless browser with an empty profile, which calls nobody by itself."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("NOT TESTED IN A BROWSER: install chromium and put it on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return [
        program,
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        f"--user-data-dir={tmp_path_factory.mktemp('chromium')}",
        *(["--no-sandbox"] if is_root else []),  # as root, it starts no other way
    ]


@pytest.fixture
def prefix() -> str:
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture(scope="session")
def real_logs() -> Path:
    if REAL_LOGS is None or not REAL_LOGS.is_dir():
        pytest.skip("NOT TESTED ON REAL LOGS: set FRESHRANK_DATA to the folder that holds them")
    return REAL_LOGS


@pytest.fixture
def deployment(broker: Broker, prefix: str, tmp_path: Path) -> Iterator[Deployment]:
    with closing(Deployment(broker.address, prefix, tmp_path)) as made:
        yield made
