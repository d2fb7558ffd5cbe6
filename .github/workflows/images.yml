# Devices that differ from their last release become candidates, and proved candidates become releases.
# docs/guides/ci.md lists the settings.
name: Images

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  KILN_PACKAGE: ${{ vars.KILN_PACKAGE }}

jobs:
  matrix:
    if: vars.KILN_REPO != ''
    runs-on: ubuntu-24.04  # It must reach the registry.
    permissions:
      contents: read
      packages: read
    outputs:
      matrix: ${{ steps.select.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: select
        env:
          KILN_DEVICES: ${{ vars.KILN_DEVICES }}
          KILN_IMAGES: ${{ vars.KILN_IMAGES }}
          KILN_REPO: ${{ vars.KILN_REPO }}
          KILN_USERNAME: ${{ vars.KILN_USERNAME }}
          KILN_PASSWORD: ${{ secrets.KILN_PASSWORD }}
          JOB_TOKEN: ${{ github.token }}
        run: |
          # A run by hand builds every device.
          released_in=$KILN_REPO
          [ "$GITHUB_EVENT_NAME" != workflow_dispatch ] || released_in=
          matrix=$(KILN_SIGN='' .ci/kiln matrix --device "${KILN_DEVICES:-cpu}" ${released_in:+--repo "$released_in"} \
            ${KILN_IMAGES:+--images "$KILN_IMAGES"})
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  device:
    name: ${{ matrix.device }}
    needs: matrix
    if: fromJSON(needs.matrix.outputs.matrix).include[0] != null
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.matrix.outputs.matrix) }}
    permissions:
      contents: read
      packages: write
      id-token: write
      security-events: write
      actions: read
    uses: ./.github/workflows/device.yml
    with:
      entry: ${{ toJSON(matrix) }}
    secrets:
      KILN_PASSWORD: ${{ secrets.KILN_PASSWORD }}
      COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
      COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
