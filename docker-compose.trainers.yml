# Two trainers on one model. docs/trainers.md explains it.
#   docker compose -f docker-compose.yml -f docker-compose.trainers.yml up --build --wait
x-sharing: &sharing
  FRESHRANK_TRAINERS: "2"
  FRESHRANK_CHECKPOINTS: /var/lib/freshrank/checkpoints  # on the volume that both mount

services:
  trainer:
    environment:
      <<: *sharing
      FRESHRANK_TRAINER_HOST: first.trainers
    networks:
      default:
      trainers: {aliases: [first.trainers]}

  trainer-2:
    extends: {file: docker-compose.yml, service: trainer}
    command: [run, --role, trainer, --state, /var/lib/freshrank/state-2]
    ports: !reset []
    environment:
      <<: *sharing
      FRESHRANK_TRAINER_HOST: second.trainers
    networks:
      default: {aliases: [trainer]}  # so that Prometheus finds it
      trainers: {aliases: [second.trainers]}

networks:
  trainers: {internal: true}  # they have no authentication, so no other service joins it
