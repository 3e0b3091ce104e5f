# Serves TLS with your certificate, in either profile:
#
#   export COMPOSE_FILE=compose.yaml:compose.tls.yaml
#   export MILLRACE_TLS_CERT=/etc/tls/fullchain.pem MILLRACE_TLS_KEY=/etc/tls/privkey.pem
#   docker compose up
#
# The gateway ends TLS, since it routes by headers. The hops from there to the servers and their sidecars have TLS too,
# with a certificate that make-secrets makes.

x-node: &node
  environment:
    MILLRACE_TLS_CERT: /secrets/node.pem
    MILLRACE_TLS_KEY: /secrets/node.pem
    MILLRACE_SIDECAR_CA: /secrets/node-ca.pem

x-sidecar: &sidecar
  environment:
    MILLRACE_TLS_CERT: /secrets/node.pem
    MILLRACE_TLS_KEY: /secrets/node.pem
    MILLRACE_TLS_CA: /secrets/node-ca.pem

services:
  # It copies the two files, since the other containers' users may not read a private key of the host's.
  secrets:
    volumes:
      - {type: bind, source: "${MILLRACE_TLS_CERT:?name a PEM certificate}", target: /tls/cert.pem, read_only: true}
      - {type: bind, source: "${MILLRACE_TLS_KEY:?name its PEM key}", target: /tls/key.pem, read_only: true}

  server:
    environment:
      MILLRACE_TLS_CERT: /secrets/server.pem
      MILLRACE_TLS_KEY: /secrets/server.pem

  server-1: *node
  server-2: *node
  server-3: *node
  sidecar-1: *sidecar
  sidecar-2: *sidecar
  sidecar-3: *sidecar

  gateway:
    environment: {WITH_TLS: "1"}
    volumes: ["secrets:/secrets:ro"]
