"""The compose file's services as plain processes, each confined as its container is.

Only addresses and paths are changed.
"""

import json
import re
import secrets
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from freshrank.config import load_settings
from freshrank.demo.over_kafka import feed_endlessly
from freshrank.errors import FreshrankError
from freshrank.localkafka.broker import free_port
from freshrank.streams.kafka.reading import read
from tests.deploy import files
from tests.deploy.container import Container
from tests.deployment import Deployment
from tests.web.calls import call


class Stack(Deployment):
    def __init__(self, address, prefix, folder):
        super().__init__(address, prefix, folder, partitions=8)
        self.token = secrets.token_hex()
        self.services = files.services(FRESHRANK_HTTP_TOKEN=self.token, FRESHRANK_PREFIX=prefix)
        self.containers = {
            name: Container(service, folder / name) for name, service in self.services.items()
        }
        self.ports = {name: free_port() for name in self.services}

    def here(self, name, text):
        """What `text` in that service's container comes to on this machine."""
        changes = {
            "kafka:19092": self.settings.kafka,
            "0.0.0.0": "127.0.0.1",
            "8080": str(self.ports[name]),
        }
        changes |= {
            volume["target"]: f"{self.folder / name}{volume['target']}"
            for volume in self.services[name]["volumes"]
        }
        pattern = rf"(?<!\w)({'|'.join(map(re.escape, changes))})\b"
        return re.sub(pattern, lambda found: changes[found[0]], text)

    def up(self, name):
        service = self.services[name]
        environment = {key: self.here(name, text) for key, text in service["environment"].items()}
        environment["FRESHRANK_ARMS"] = '{"b": {"share": 0.5}}'  # some alerts are about arms
        command = [self.here(name, text) for text in service["command"]]
        program = [sys.executable, "-m", "freshrank", *command]
        self._spawn(name, **self.containers[name].confined(program, environment))

    def up_prometheus(self):
        """Compose's DNS and secret become a list of ports and a file, and it scrapes sooner."""
        config = files.read_yaml("prometheus.yml")
        config["global"]["scrape_interval"] = "500ms"
        (job,) = config["scrape_configs"]
        (discovery,) = job.pop("dns_sd_configs")
        assert discovery["port"] == 8080
        targets = [f"127.0.0.1:{self.ports[name]}" for name in discovery["names"]]
        job["static_configs"] = [{"targets": targets}]
        (secret,) = self.services["prometheus"]["secrets"]
        assert job["authorization"]["credentials_file"] == f"/run/secrets/{secret['source']}"
        job["authorization"] = {"credentials": self.token}
        changed = Path(self.here("prometheus", "/etc/prometheus/prometheus.yml")).with_stem("here")
        changed.write_text(yaml.safe_dump(config))
        command = [
            files.tool("prometheus"),
            f"--config.file={changed}",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{self.ports['prometheus']}",
        ]
        self._spawn("prometheus", args=command, cwd=self.folder / "prometheus")

    def is_healthy(self, name):
        _, _, *arguments = (
            self.here(name, text) for text in self.services[name]["healthcheck"]["test"]
        )
        return subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 0

    def prometheus(self, path, **query):
        answer = call(
            f"http://127.0.0.1:{self.ports['prometheus']}", f"/api/v1/{path}?{urlencode(query)}"
        )
        assert answer.status == 200, answer.text
        return json.loads(answer.text)["data"]

    def _spawn(self, name, **how):
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(**how, stdout=log, stderr=log)


@pytest.fixture
def stack(broker, prefix, tmp_path):
    with closing(Stack(broker.address, prefix, tmp_path)) as made:
        yield made


def test_the_services_learn_from_the_feed_and_every_panel_and_alert_finds_its_metrics(stack):
    stack.client.item("pets-9999", {"author": "pets-author-1"})  # as an earlier feed leaves one
    stack.client.item("real", {"author": "ann"})
    stack.client.flush()
    assert not stack.is_healthy("trainer")
    stack.up_prometheus()
    for name in ("trainer", "worker"):
        stack.up(name)
    for name in ("trainer", "worker"):
        url = stack.url(name)
        stack.wait_for(lambda url=url: call(url, "/health/ready").status == 200)
        assert stack.is_healthy(name)
    stack.up("feed")

    def has_data(query):
        found = stack.prometheus("query", query=query)["result"]
        return any(sample["value"][1] != "NaN" for sample in found)

    for query in [*files.dashboard_queries(), 'freshrank_learned_total{kind="dislike"} > 0']:
        stack.wait_for(lambda query=query: has_data(query))
    assert stack.stop("feed") == 0, stack.log("feed")

    groups = stack.prometheus("rules")["groups"]
    loaded = {rule["name"]: rule["query"] for group in groups for rule in group["rules"]}
    assert loaded.keys() == files.alerts().keys()
    selectors = set(re.findall(r"\b(?:freshrank_\w+|up)(?:\{.*?\})?", " ".join(loaded.values())))
    assert selectors and not [one for one in selectors if not has_data(one)]

    items = {record.key: record.value for record in read(stack.settings, stack.topics.items)}
    assert b'"removed":true' in items[b"pets-9999"] and b"ann" in items[b"real"]
    assert stack.status().dead_letters == 0

    stack.client.click("a real user", "real")
    stack.client.flush()
    with pytest.raises(FreshrankError, match="this deployment has real traffic"):
        next(feed_endlessly(stack.settings, 1))
    assert (stack.stop("worker"), stack.stop("trainer")) == (0, 0)
    for name in ("trainer", "worker", "feed"):
        assert "cannot be kept" not in stack.log(name)


def test_the_feed_says_when_nothing_is_running(broker, prefix, monkeypatch):
    monkeypatch.setattr("freshrank.demo.over_kafka._PATIENCE_S", 0)
    with pytest.raises(FreshrankError, match="no trainer has reported"):
        next(feed_endlessly(load_settings(kafka=broker.address, prefix=prefix), 1))
