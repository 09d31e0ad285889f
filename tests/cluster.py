"""A real Kafka cluster of three nodes on the loopback interface. Each is broker and controller."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kafka import KafkaAdminClient
from kafka.errors import KafkaError

from freshrank.localkafka.broker import Broker, free_port
from tests.waiting import attempts

NODES = (1, 2, 3)
PATIENCE_S = 120
PROPERTIES = {
    "offsets.topic.replication.factor": "3",
    "transaction.state.log.replication.factor": "3",
    "transaction.state.log.min.isr": "2",
    "broker.session.timeout.ms": "4000",  # how long a killed node stays a leader
    "replica.lag.time.max.ms": "10000",
    "log.cleaner.dedupe.buffer.size": "8388608",
}


class Node(Broker):
    heap_mb = 384

    @property
    def running(self):
        return self._jvm is not None

    def kill(self):
        """As kill -9 does. `start` brings it back."""
        self._jvm.kill()
        self.stop()


class Cluster:
    """`nodes` holds each `Node` by its id. The cluster goes on working with any one down."""

    def __init__(self, folder, properties=None):
        ports = [free_port() for _ in range(2 * len(NODES))]
        controllers = {number: f"127.0.0.1:{ports.pop()}" for number in NODES}
        voters = ",".join(f"{number}@{address}" for number, address in controllers.items())
        self.nodes = {}
        for number, port in zip(NODES, ports, strict=True):
            own = {
                "node.id": str(number),
                "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://{controllers[number]}",
                "controller.quorum.voters": voters,
            }
            node = Node(
                folder / f"node-{number}", port, None, PROPERTIES | own | (properties or {})
            )
            self.nodes[number] = node
            node.cluster_id = self.nodes[NODES[0]].cluster_id
        self.address = ",".join(node.address for node in self.nodes.values())

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Starts the nodes that are down, together, since none answers without a majority."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(Node.start, [one for one in self.nodes.values() if not one.running]))
        self._await("all nodes to join", lambda admin: self._unfenced(admin) == set(NODES))

    def stop(self):
        """By force: the last node would wait in vain for a controller's leave to go."""
        for node in self.nodes.values():
            if node.running:
                node.kill()

    def leader(self, topic, partition=0):
        """The node that leads a partition. It waits until that is a running one."""

        def running_leader(admin):
            for one in self._partitions(admin, [topic]):
                node = self.nodes.get(one["leader_id"])
                if one["partition_index"] == partition and node and node.running:
                    return node
            return None

        return self._await(f"a leader of {topic}:{partition}", running_leader)

    def wait_until_in_sync(self):
        """Until every replica of every topic has caught up, so that another node may go."""

        def in_sync(admin):
            return self._unfenced(admin) == set(NODES) and all(
                set(one["isr_nodes"]) == set(one["replica_nodes"])
                for one in self._partitions(admin, None)
            )

        self._await("all replicas to catch up", in_sync)

    @staticmethod
    def _unfenced(admin):
        brokers = admin.describe_cluster()["brokers"]
        return {one["broker_id"] for one in brokers if not one["is_fenced"]}

    @staticmethod
    def _partitions(admin, topics):
        return [one for topic in admin.describe_topics(topics) for one in topic["partitions"]]

    def _await(self, what, answer):
        for _ in attempts(PATIENCE_S):
            up = [node.address for node in self.nodes.values() if node.running]
            with (
                suppress(KafkaError),
                KafkaAdminClient(bootstrap_servers=up, request_timeout_ms=3000) as admin,
            ):
                if found := answer(admin):
                    return found
        raise TimeoutError(f"waited {PATIENCE_S} s for {what}")
