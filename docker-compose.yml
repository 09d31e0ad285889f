# freshrank on one machine, with a simulated feed. docs/deployment.md explains it.
#   echo "FRESHRANK_HTTP_TOKEN=$(openssl rand -hex 32)" > .env
#   docker compose up --build --wait
name: freshrank

x-environment: &environment
  FRESHRANK_KAFKA: kafka:19092
  FRESHRANK_PREFIX:  # passed on, if it is set

x-serving: &serving
  <<: *environment
  FRESHRANK_HTTP_HOST: 0.0.0.0
  FRESHRANK_HTTP_PORT: "8080"
  FRESHRANK_HTTP_TOKEN: ${FRESHRANK_HTTP_TOKEN:?put one in .env, such as the output of openssl rand -hex 32}

x-settings: &settings ./deploy/freshrank.toml:/etc/freshrank/freshrank.toml:ro

x-container: &container
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-run: &run
  <<: *container
  environment: *serving
  restart: unless-stopped  # a process exits on any error that it cannot repair
  stop_grace_period: 1m
  depends_on:
    kafka: {condition: service_healthy}
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8080/health/ready")
    interval: 10s
    timeout: 5s
    retries: 6
    start_period: 10m  # it may have to compile kernels, or to rebuild its state

services:
  kafka:
    image: apache/kafka:4.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      retries: 4
      start_period: 2m

  trainer:
    <<: *run
    command: [run, --role, trainer, --state, /var/lib/freshrank/state]
    ports: ["127.0.0.1:8080:8080"]
    volumes: [*settings, "trainer:/var/lib/freshrank"]

  worker:
    <<: *run
    command: [run, --role, worker, --state, /var/lib/freshrank/state]
    # So that --scale works, each worker gets a free port and a volume of its own.
    ports: ["127.0.0.1::8080"]
    volumes: [*settings, /var/lib/freshrank]

  feed:
    <<: *container
    command: [feed]
    environment: *environment
    volumes: [*settings]
    restart: on-failure:5  # it refuses a deployment that has real traffic
    depends_on:
      trainer: {condition: service_healthy}
      worker: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [http_token]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      retries: 6

secrets:
  http_token:
    environment: FRESHRANK_HTTP_TOKEN

volumes:
  kafka:
  trainer:
  prometheus:
