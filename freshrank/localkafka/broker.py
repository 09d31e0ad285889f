"""A real, single-node Apache Kafka on the loopback interface, for trials and tests."""

import base64
import os
import socket
import subprocess
import time
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from kafka import KafkaAdminClient
from kafka.admin import UserScramCredentialUpsertion
from kafka.errors import KafkaError

from freshrank.errors import FreshrankError
from freshrank.localkafka.jars import fetch_jars, find_java, jar_folder, telling_lines

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 30

# Paths are relative to the data folder, so that no name needs escaping in a properties file.
_BROKER_PROPERTIES = """\
process.roles=broker,controller
node.id=1
listeners={listeners},CONTROLLER://{host}:{controller_port}
advertised.listeners={listeners}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{host}:{controller_port}
log.dirs=topics
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=2
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=2
transaction.abort.timed.out.transaction.cleanup.interval.ms=1000
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
broker.heartbeat.interval.ms=500
log.cleaner.backoff.ms=1000
log.cleaner.dedupe.buffer.size=33554432
num.network.threads=2
num.io.threads=4
"""

_SECURE_PROPERTIES = """\
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL
ssl.keystore.type=PEM
ssl.keystore.location=server.pem
ssl.truststore.type=PEM
ssl.truststore.location=ca.pem
listener.name.ssl.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config={modules}.plain.PlainLoginModule required \
user_{username}="{password}";
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={modules}.scram.ScramLoginModule required;
"""

_LOG4J_PROPERTIES = """\
appender.file.type=RollingFile
appender.file.name=file
appender.file.fileName=broker.log
appender.file.filePattern=broker.log.%i
appender.file.append=false
appender.file.layout.type=PatternLayout
appender.file.layout.pattern=[%d] %p %m (%c)%n
appender.file.policy.type=SizeBasedTriggeringPolicy
appender.file.policy.size=20MB
appender.file.strategy.type=DefaultRolloverStrategy
appender.file.strategy.max=2
rootLogger.level=INFO
rootLogger.appenderRef.file.ref=file
"""

_JVM_FLAGS = [
    "-Xms128m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    "-Dlog4j2.configurationFile=log4j2.properties",
]

# Runs a command, and ends it when stdin closes. Only we hold the other end of that pipe, so the
# JVM stops however we die, kill -9 included. `kill 0` reaches only the session made for it.
_TETHER = ["/bin/sh", "-c", 'exec 3<&0; (read _ <&3; kill 0) & exec "$@"', "tether"]


_GIVEN_PORTS: deque[int] = deque(maxlen=1000)


def free_port() -> int:
    """A loopback port that nothing listens on just now, and that was not lately given out."""
    while True:
        with socket.create_server((_HOST, 0)) as probe:
            port = int(probe.getsockname()[1])
        if port not in _GIVEN_PORTS:
            _GIVEN_PORTS.append(port)
            return port


@dataclass(frozen=True)
class SecureListeners:
    """For tests, beside the open listener. `username` and `password` must be alphanumeric."""

    sasl_port: int  # SASL_SSL, with PLAIN and SCRAM-SHA-512
    mutual_port: int  # SSL, for clients with a certificate from the CA
    ca_pem: bytes
    server_pem: bytes = field(repr=False)  # a PKCS #8 key, then its certificate
    username: str
    password: str = field(repr=False)


class Broker:
    """Apache Kafka in KRaft mode. Topics stay in `data`, beside the broker's log.

    `properties` are Kafka's own settings, and win over the ones here.
    """

    heap_mb = 768

    def __init__(
        self,
        data: Path,
        port: int = 9092,
        secure: SecureListeners | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> None:
        if not 0 < port < 65536:
            raise FreshrankError(f"{port} is not a port; choose one from 1 to 65535")
        self.data = data.resolve()
        self.port = port
        self.address = f"{_HOST}:{port}"
        self.secure = secure
        self.properties = dict(properties or {})
        # Used only for a new data folder.
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self.log = self.data / "broker.log"
        self._console = self.data / "console.log"
        self._jvm: subprocess.Popen[bytes] | None = None
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Return once the broker answers requests. The first call fetches Kafka's jars."""
        java = [find_java(), *_JVM_FLAGS, f"-Xmx{self.heap_mb}m", "-cp", str(jar_folder() / "*")]
        with ExitStack() as held:
            self._claim_data(held)
            self._check_port()
            fetch_jars()
            self._configure()
            if not (self.data / "topics" / "meta.properties").exists():
                self._format(java)
            self._jvm = self._spawn(held, [*java, "kafka.Kafka", "broker.properties"])
            self._await_requests(self._jvm)
            if self.secure:
                self._add_scram_user(self.secure)
            self._held = held.pop_all()

    def stop(self) -> None:
        """Shut the broker down, if it runs, and release its data folder."""
        self._jvm = None
        self._held.close()

    def wait(self) -> None:
        """Block until the broker ends; raise unless `stop` is what ended it."""
        if jvm := self._jvm:
            jvm.wait()
            if self._jvm is jvm:
                self.stop()
                raise self._failure(f"stopped with status {jvm.returncode}")

    def _claim_data(self, held: ExitStack) -> None:
        try:
            self.data.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(self.data / "broker.lock", timeout=0, thread_local=False))
        except Timeout:
            raise FreshrankError(
                f"another broker is using {self.data}; stop it, or choose another --data folder"
            ) from None
        except OSError as error:
            raise FreshrankError(
                f"cannot keep the broker's data in {self.data}: {error.strerror}; "
                "choose another --data folder"
            ) from error

    def _check_port(self) -> None:
        try:
            socket.create_server((_HOST, self.port)).close()
        except OSError as error:
            raise FreshrankError(
                f"cannot listen on {self.address}: {os.strerror(error.errno or 0).lower()}; "
                "stop what is there, or choose another --port"
            ) from error

    def _configure(self) -> None:
        ports, extra = {"PLAINTEXT": self.port}, ""
        if secure := self.secure:
            ports |= {"SASL_SSL": secure.sasl_port, "SSL": secure.mutual_port}
            extra = _SECURE_PROPERTIES.format(
                modules="org.apache.kafka.common.security",
                username=secure.username,
                password=secure.password,
            )
            self.data.chmod(0o700)
            (self.data / "ca.pem").write_bytes(secure.ca_pem)
            (self.data / "server.pem").write_bytes(secure.server_pem)
        while (controller_port := free_port()) in ports.values():
            pass
        listeners = ",".join(f"{name}://{_HOST}:{port}" for name, port in ports.items())
        (self.data / "broker.properties").write_text(
            _BROKER_PROPERTIES.format(
                host=_HOST, listeners=listeners, controller_port=controller_port
            )
            + extra
            + "".join(f"{name}={value}\n" for name, value in self.properties.items())
        )
        (self.data / "log4j2.properties").write_text(_LOG4J_PROPERTIES)
        self.log.unlink(missing_ok=True)  # or an earlier run's errors would be reported as ours

    def _format(self, java: list[str]) -> None:
        tool = ["kafka.tools.StorageTool", "format", "--config=broker.properties"]
        with ExitStack() as held:
            if self._spawn(held, [*java, *tool, f"--cluster-id={self.cluster_id}"]).wait():
                raise self._failure("could not format its data folder")

    def _spawn(self, held: ExitStack, command: list[str]) -> subprocess.Popen[bytes]:
        with self._console.open("wb") as console:
            jvm = subprocess.Popen(
                [*_TETHER, *command],
                cwd=self.data,
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        held.callback(_end, jvm)
        return jvm

    def _await_requests(self, jvm: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self._answers():
            if jvm.poll() is not None:
                raise self._failure(f"died while starting, with status {jvm.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"did not answer within {_START_TIMEOUT_S} s")
            time.sleep(0.1)

    def _answers(self) -> bool:
        try:
            socket.create_connection((_HOST, self.port), timeout=1).close()
            with KafkaAdminClient(
                bootstrap_servers=self.address, bootstrap_timeout_ms=2000, request_timeout_ms=2000
            ) as admin:
                brokers = admin.describe_cluster()["brokers"]
        except (OSError, KafkaError):
            return False
        return any(not broker["is_fenced"] for broker in brokers)

    def _add_scram_user(self, secure: SecureListeners) -> None:
        user = UserScramCredentialUpsertion(secure.username, "SCRAM-SHA-512", secure.password)
        with KafkaAdminClient(bootstrap_servers=self.address) as admin:
            admin.alter_user_scram_credentials([user])

    def _failure(self, what: str) -> FreshrankError:
        logs = [path for path in (self._console, self.log) if path.exists()]
        lines = telling_lines("".join(path.read_text(errors="replace") for path in logs))
        return FreshrankError(f"Kafka {what}; its logs are in {self.data}{lines}")


def _end(jvm: subprocess.Popen[bytes]) -> None:
    assert jvm.stdin
    jvm.stdin.close()  # the tether turns this into SIGTERM
    try:
        jvm.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        jvm.kill()
        jvm.wait()
