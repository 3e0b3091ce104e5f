# Builds the wheels, archives and images of a tag such as v0.1.0, and keeps them as the run's artifacts.
# It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag names the version in Cargo.toml
        if: github.ref_type == 'tag'
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  wheel:
    needs: version
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    # A binary needs the glibc that it was built on, and this one's is 2.28.
    container: almalinux:8
    steps:
      - name: Install a C compiler and Python
        run: |
          dnf install --assumeyes binutils findutils gcc-toolset-14-gcc git-core openssl python3.12 python3.12-pip
          ln --symbolic /usr/bin/python3.12 /usr/local/bin/python3
          echo /opt/rh/gcc-toolset-14/root/usr/bin >>"$GITHUB_PATH"
      - uses: actions/checkout@v5
      - uses: dtolnay/rust-toolchain@1.95.0
      - run: cargo build --release --locked
      - run: release/wheel target/release/millrace dist
      - run: release/archive target/release/millrace dist
      - run: tests/wheel/run dist/*.whl
      - uses: actions/upload-artifact@v5
        with:
          name: millrace-${{ matrix.arch }}
          path: dist
          if-no-files-found: error

  image:
    needs: version
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: cpu, arch: x86_64, runner: ubuntu-24.04 }
          - { target: cpu, arch: aarch64, runner: ubuntu-24.04-arm }
          - { target: cuda, arch: x86_64, runner: ubuntu-24.04 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - run: docker build --file docker/Dockerfile --target "$TARGET" --tag "millrace:$TARGET" .
      - name: Check that it starts, on the CPU
        run: |
          docker run --detach --name server --env MILLRACE_ALLOW_ANONYMOUS=1 --env MILLRACE_DEVICE=cpu "millrace:$TARGET"
          timeout 60 sh -c 'until docker exec server millrace ready; do sleep 1; done' || { docker logs server; exit 1; }
      - run: docker save "millrace:$TARGET" | gzip >image.tar.gz
      - uses: actions/upload-artifact@v5
        with:
          name: image-${{ matrix.target }}-${{ matrix.arch }}
          path: image.tar.gz
          compression-level: 0
          if-no-files-found: error
