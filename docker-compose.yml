# docker compose up --exit-code-from client

x-moose: &moose
  image: moose-py
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *moose
  command: sh -c 'exec moose worker --name "$$PARTY" --listen 0.0.0.0:50000 --certs /certs --storage /storage'
  depends_on:
    authority: {condition: service_healthy}
  healthcheck:
    test: python -m moose_runtime.worker.health "$$PARTY" localhost:50000 /certs
    interval: 3s
    timeout: 10s
    start_period: 120s

services:
  # Issues new keys on each start, and has no network. It then idles, since any exit would stop the others.
  authority:
    <<: *moose
    pull_policy: build
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        MOOSE_BASE_IMAGE: ${MOOSE_BASE_IMAGE:-python:3.12-slim}
    command: sh -c 'moose certs --renew /certs alice bob carole client && touch /tmp/issued && exec sleep infinity'
    network_mode: none
    tmpfs: ["/tmp:mode=1777"]
    volumes:
      - authority:/certs
      - alice-certs:/certs/alice
      - bob-certs:/certs/bob
      - carole-certs:/certs/carole
      - client-certs:/certs/client
    healthcheck:
      test: test -e /tmp/issued
      interval: 1s
      start_period: 60s

  alice:
    <<: *worker
    environment: {PARTY: alice}
    volumes: ["alice-certs:/certs:ro,nocopy", "alice-storage:/storage"]

  bob:
    <<: *worker
    environment: {PARTY: bob}
    volumes: ["bob-certs:/certs:ro,nocopy", "bob-storage:/storage"]

  carole:
    <<: *worker
    environment: {PARTY: carole}
    volumes: ["carole-certs:/certs:ro,nocopy", "carole-storage:/storage"]

  client:
    <<: *moose
    command: moose demo --cluster /data/cluster.toml --rows /data/rows.csv
    volumes:
      - client-certs:/certs:ro,nocopy
      - ./deploy/cluster.toml:/data/cluster.toml:ro
      - ./moose_py/demo/rows.csv:/data/rows.csv:ro
    depends_on:
      alice: {condition: service_healthy}
      bob: {condition: service_healthy}
      carole: {condition: service_healthy}

volumes:
  authority:
  alice-certs:
  bob-certs:
  carole-certs:
  client-certs:
  alice-storage:
  bob-storage:
  carole-storage:
