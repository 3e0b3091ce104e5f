# docker compose up                      Postgres and one server
# docker compose --profile cluster up    Postgres and three servers with sidecars, behind one address
#
# .env has the settings. This prints the admin key: docker compose exec -T postgres cat /secrets/admin-key

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  MILLRACE_DATABASE_URL_FILE: /secrets/database-url
  MILLRACE_DATABASE_WAIT: 2m

x-millrace: &millrace
  <<: *confined
  image: ${MILLRACE_IMAGE:-millrace}:cpu
  pull_policy: never
  init: true
  networks: [internal]
  depends_on:
    postgres: {condition: service_healthy}

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  target: cpu
  args: [RUST_IMAGE, RUNTIME_IMAGE, PYTHON_IMAGE]

x-server: &server
  <<: *millrace
  # Longer than --request-timeout, so that every accepted request is answered.
  stop_grace_period: 70s

x-server-environment: &server-environment
  <<: *environment
  MILLRACE_ADMIN_KEY_FILE: /secrets/admin-key

x-node: &node
  <<: *server
  profiles: [cluster]
  environment:
    <<: *server-environment
    MILLRACE_CLUSTER_SECRET_FILE: /secrets/cluster-secret

x-sidecar: &sidecar
  <<: *millrace
  profiles: [cluster]
  environment:
    <<: *environment
    MILLRACE_LISTEN: 0.0.0.0:7000
    MILLRACE_CLUSTER_SECRET_FILE: /secrets/cluster-secret
  volumes: ["secrets:/secrets:ro"]
  # The image's check is for servers. /v1/nodes shows which sidecars are live.
  healthcheck: {disable: true}

services:
  secrets:
    image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
    entrypoint: [sh, /make-secrets]
    environment: [MILLRACE_ADMIN_KEY]
    network_mode: none
    volumes: ["secrets:/secrets", "./make-secrets:/make-secrets:ro"]

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
    restart: unless-stopped
    environment:
      POSTGRES_USER: millrace
      POSTGRES_INITDB_ARGS: --data-checksums
      POSTGRES_PASSWORD_FILE: /secrets/postgres-password
    networks: [internal]
    volumes: ["database:/var/lib/postgresql/data", "secrets:/secrets:ro"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    # Over TCP, since the server that sets up a new database listens only on its socket.
    healthcheck:
      test: [CMD, pg_isready, -q, -h, 127.0.0.1, -U, millrace]
      interval: 3s
      timeout: 10s
      start_period: 2m
    stop_signal: SIGINT
    stop_grace_period: 60s

  server:
    <<: *server
    profiles: [single]
    build: *build
    environment: *server-environment
    networks: [internal, default]
    ports: ["${MILLRACE_PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["cache:/data", "secrets:/secrets:ro"]

  # A server depends on its sidecar so that it is stopped first, and can drain.
  server-1:
    <<: *node
    command: serve --sidecar sidecar-1:7000
    depends_on: [sidecar-1]
    volumes: ["cache-1:/data", "secrets:/secrets:ro"]
  server-2:
    <<: *node
    command: serve --sidecar sidecar-2:7000
    depends_on: [sidecar-2]
    volumes: ["cache-2:/data", "secrets:/secrets:ro"]
  server-3:
    <<: *node
    command: serve --sidecar sidecar-3:7000
    depends_on: [sidecar-3]
    volumes: ["cache-3:/data", "secrets:/secrets:ro"]

  sidecar-1:
    <<: *sidecar
    # For all six, which share the image. The others depend on this one, or Compose 1 may try to pull it first.
    build: *build
    command: sidecar --advertise sidecar-1:7000
  sidecar-2:
    <<: *sidecar
    command: sidecar --advertise sidecar-2:7000
    depends_on: [sidecar-1]
  sidecar-3:
    <<: *sidecar
    command: sidecar --advertise sidecar-3:7000
    depends_on: [sidecar-1]

  gateway:
    <<: *confined
    profiles: [cluster]
    image: ${HAPROXY_IMAGE:-haproxy:3.2}
    networks: [internal, default]
    ports: ["${MILLRACE_PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    depends_on: [server-1, server-2, server-3]
    stop_signal: SIGUSR1
    stop_grace_period: 70s

networks:
  default:
  internal:
    internal: true

volumes:
  secrets:
  database:
  cache:
  cache-1:
  cache-2:
  cache-3:
