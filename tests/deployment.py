"""Real `freshrank run` processes on the real broker, with short timers and small tables."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing

from freshrank.client import Client
from freshrank.config import Duration, load_settings
from freshrank.core.training.progress import Learned
from freshrank.inputs.files import read_log
from freshrank.inputs.send import send_log
from freshrank.streams.admin.status import read_status
from tests.waiting import attempts

PATIENCE_S = 180  # the first process on a new install compiles the kernels
IMPORTING_S = 2.5  # in which a new process learns nothing, and asking only takes its CPU
PROGRAM = "-m", "freshrank"

QUICK = {
    "model": "ftrl",
    "learned_retrieval": False,
    "window": "1s",
    "settle": "300ms",
    "commit_interval": "200ms",
    "flush_interval": "300ms",
    "publish_interval": "200ms",
    "checkpoint_interval": "1s",
    "session_timeout": "4s",
    "http_port": 0,
    "max_items": 8192,
    "wide__rows": 1 << 16,
    "deep__counter_rows": 1 << 16,
    "deep__embedding_rows": 1 << 12,
}


class Deployment:
    imported_at = 0

    def __init__(self, address, prefix, folder, partitions=3, security=None):
        self.folder = folder
        self.settings = load_settings(
            kafka=address, prefix=prefix, partitions=partitions, security=security
        )
        self.client = Client(self.settings)
        self.topics = self.client.topics
        self.processes = {}
        self.common = {**QUICK, "kafka": address, "prefix": prefix}
        self.common |= {f"security__{name}": value for name, value in (security or {}).items()}

    def environment(self, **settings):
        named = {**self.common, **settings}
        return os.environ | {f"FRESHRANK_{name.upper()}": str(named[name]) for name in named}

    def command(self, *arguments, **settings):
        return subprocess.run(
            [sys.executable, *PROGRAM, *map(str, arguments)],
            env=self.environment(**settings),
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def start(self, name="main", program=PROGRAM, **settings):
        self.imported_at = time.monotonic() + IMPORTING_S
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, *program, "run", "--state", self.folder / name],
                env=self.environment(**settings),
                stderr=log,
            )

    def stop(self, name="main", how=signal.SIGTERM):
        process = self.processes.pop(name)
        process.send_signal(how)
        try:
            return process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise AssertionError(f"{name} did not stop:\n{self.log(name)}") from None

    def stop_cleanly(self, *names):
        for name in names or ["main"]:
            assert self.stop(name) == 0, self.log(name)

    def kill(self, name="main"):
        self.stop(name, signal.SIGKILL)

    def failure(self, name="main", **settings):
        """Start a process that must refuse to run, and return its message."""
        done = self.command("run", "--state", self.folder / name, **settings)
        assert done.returncode == 1, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done.stderr.splitlines()[-1]

    def send(self, log):
        log.write_csv(self.folder / "log.csv")
        settings = self.settings.model_copy(update={"feedback_delay": Duration(500)})
        with Client(settings) as client:
            send_log(client, read_log(self.folder / "log.csv"), {}, {})

    def log(self, name="main"):
        return (self.folder / f"{name}.log").read_text()

    def url(self, name="main"):
        """Where that process serves HTTP, once it does."""
        return self.wait_for(lambda: re.findall(r"HTTP on (\S+)", self.log(name)))[-1]

    def status(self):
        return read_status(self.settings)

    def check_alive(self):
        for name, process in self.processes.items():
            assert process.poll() is None, f"{name} exited {process.returncode}:\n{self.log(name)}"

    def wait_for(self, condition):
        """The first truthy result. A process that has died ends the wait at once."""
        for _ in attempts(PATIENCE_S):
            if result := condition():
                return result
            self.check_alive()
        raise AssertionError((self.status(), *map(self.log, self.processes)))

    def wait_until_learned(self, impressions, clicks=0, dislikes=0):
        return self.wait_until(Learned(impressions, clicks, dislikes))

    def wait_until(self, learned):
        """Wait for so many events and for nothing to be outstanding, then demand these counts."""
        self.client.flush()
        self._wait_for_imports()

        def finished():
            status = self.status()
            is_idle = not status.open_impressions and not status.lag
            return is_idle and status.learned.events >= learned.events and status

        status = self.wait_for(finished)
        assert status.learned == learned, status
        return status

    def wait_for_list(self, user, as_of=0):
        def newest():
            with closing(self.client.scores(user, follow=False)) as rankings:
                return next((one for one in rankings if one.as_of >= as_of), None)

        self.client.flush()
        self._wait_for_imports()
        return self.wait_for(newest)

    def _wait_for_imports(self):
        time.sleep(max(self.imported_at - time.monotonic(), 0))

    def close(self):
        for name in list(self.processes):
            self.kill(name)
        self.client.close()
