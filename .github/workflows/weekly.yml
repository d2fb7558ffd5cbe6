# The tests that are too large for every push. A hosted runner ends a job after 6 hours.
name: Weekly tests

on:
  schedule:
    - cron: "43 1 * * 6"
  workflow_dispatch:

permissions:
  contents: read

concurrency: weekly-tests

jobs:
  all:
    # If the standard runner has too little disk, the job stops at once. Then name a larger one in this variable.
    runs-on: ${{ vars.KILN_LARGE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The compatibility tests run the released code.
          persist-credentials: false
      - run: .ci/make-room 70
      - name: Install the emulator for the arm64 test
        run: sudo apt-get update && sudo apt-get install --yes qemu-user-static
      # The tests pull nothing themselves, and making this image instead needs root.
      - run: docker pull debian:trixie-slim
      - run: scripts/test --all

  engines:
    runs-on: ubuntu-24.04
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/make-room 30
      - run: .ci/in-debian scripts/test --engines
