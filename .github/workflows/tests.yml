name: Tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The compatibility tests run the released code.
          persist-credentials: false
      - run: .ci/make-room 30
      # The tests pull nothing themselves, and making this image instead needs root.
      - run: docker pull debian:trixie-slim
      - run: scripts/test
      - run: scripts/test --faults
      - run: scripts/test --stacks

  current-docker:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/make-room 30
      - run: .ci/in-debian scripts/test --current-docker
