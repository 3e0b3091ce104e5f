# Gives the servers GPUs, through NVIDIA's container toolkit:
#
#   docker compose -f compose.yaml -f compose.gpu.yaml up                      one server, with every GPU
#   docker compose -f compose.yaml -f compose.gpu.yaml --profile cluster up    GPUs 0, 1 and 2, one a server

x-cuda: &cuda ${MILLRACE_IMAGE:-millrace}:cuda
x-gpu: &gpu {driver: nvidia, capabilities: [gpu]}

services:
  server:
    image: *cuda
    build: {target: cuda}
    deploy: {resources: {reservations: {devices: [{<<: *gpu, count: all}]}}}
  server-1:
    image: *cuda
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["0"]}]}}}
  server-2:
    image: *cuda
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["1"]}]}}}
  server-3:
    image: *cuda
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["2"]}]}}}
  sidecar-1: {image: *cuda, build: {target: cuda}}
  sidecar-2: {image: *cuda}
  sidecar-3: {image: *cuda}
