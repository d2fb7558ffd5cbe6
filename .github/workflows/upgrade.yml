# Open a pull request for each device whose OS has updates, and for each that passes on the newest vLLM.
# docs/guides/ci.md lists the settings.
name: Upgrade vLLM

on:
  schedule:
    - cron: "47 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: upgrade

env:
  KILN_IMAGES: ${{ vars.KILN_IMAGES }}
  KILN_PACKAGE: ${{ vars.KILN_PACKAGE }}

jobs:
  matrix:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.select.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: select
        env:
          KILN_DEVICES: ${{ vars.KILN_DEVICES }}
          KILN_UPGRADE_DEVICES: ${{ vars.KILN_UPGRADE_DEVICES }}
        run: |
          matrix=$(.ci/vllm-kiln matrix --device "${KILN_UPGRADE_DEVICES:-${KILN_DEVICES:-cpu}}" \
            ${KILN_IMAGES:+--images "$KILN_IMAGES"})
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  # This job runs the new release's code, so it may write nothing.
  upgrade:
    name: ${{ matrix.device }}
    needs: matrix
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.matrix.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for the image before and after
        env:
          DISK_GB: ${{ matrix.disk_gb }}
        run: .ci/make-room "$((DISK_GB * 2))"
      - env:
          DEVICE: ${{ matrix.device }}
          OPTIONS: ${{ vars.KILN_UPGRADE_OPTIONS }}
        run: |
          read -ra options <<< "$OPTIONS"
          .ci/upgrade "$DEVICE" "$RUNNER_TEMP/upgrades" "${options[@]}"
      - uses: actions/upload-artifact@v4
        with:
          name: upgrade-${{ matrix.device }}
          path: ${{ runner.temp }}/upgrades

  propose:
    needs: upgrade
    if: ${{ !cancelled() }} # One device's failure does not hold the others back.
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: upgrade-*
          merge-multiple: true
          path: ${{ runner.temp }}/upgrades
      - env:
          KILN_UPGRADE_TOKEN: ${{ github.token }}
        run: .ci/propose-upgrades github "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$RUNNER_TEMP/upgrades"
