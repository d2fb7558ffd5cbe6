# One device's way to a release, so that it never waits for another's card. Its jobs share only the registry.
name: Device

on:
  workflow_call:
    inputs:
      entry:
        description: One entry of what `matrix` prints
        type: string
        required: true
    secrets:
      KILN_PASSWORD:
        required: false
      COSIGN_PRIVATE_KEY:
        required: false
      COSIGN_PASSWORD:
        required: false

# Each job writes to the registry and signs. The caller must grant the same, because this file can only lower them.
permissions:
  contents: read
  packages: write
  id-token: write

env:
  KILN_REPO: ${{ vars.KILN_REPO }}
  KILN_USERNAME: ${{ vars.KILN_USERNAME }}
  KILN_IMAGES: ${{ vars.KILN_IMAGES }}
  KILN_SIGN: ${{ vars.KILN_SIGN }}
  KILN_PACKAGE: ${{ vars.KILN_PACKAGE }}
  KILN_SCANNER_MIRROR: ${{ vars.KILN_SCANNER_MIRROR }}
  SCAN: ${{ fromJSON(inputs.entry).scan }}

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(inputs.entry).builds }}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
      id-token: write
      security-events: write  # For the scan's findings. In a private repository their upload also reads the run.
      actions: read
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The history puts releases in order.
          persist-credentials: false
      - name: Make room on the disk
        env:
          DISK_GB: ${{ fromJSON(inputs.entry).disk_gb }}
        run: .ci/make-room "$DISK_GB"
      - if: env.KILN_SIGN != ''
        uses: sigstore/cosign-installer@v4.1.2
      - name: Install Grype and Syft
        if: env.SCAN == 'true'
        run: |
          .ci/install-scanners "$RUNNER_TEMP/scanners"
          echo "$RUNNER_TEMP/scanners" >> "$GITHUB_PATH"
      - env:
          DEVICE: ${{ fromJSON(inputs.entry).device }}
          PLATFORM: ${{ matrix.platform }}
          REDISTRIBUTE: ${{ vars.KILN_ALLOW_REDISTRIBUTION }}
          JOB_TOKEN: ${{ github.token }}
          KILN_PASSWORD: ${{ secrets.KILN_PASSWORD }}
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
        run: |
          [ "$REDISTRIBUTE" = true ] || REDISTRIBUTE=
          [ "$SCAN" != true ] || set -- --sarif findings.sarif
          .ci/kiln build --device "$DEVICE" --platform "$PLATFORM" --push "$KILN_REPO" --candidate "$@" \
            ${KILN_IMAGES:+--images "$KILN_IMAGES"} ${REDISTRIBUTE:+--allow-redistribution}
      - if: ${{ !cancelled() && hashFiles('findings.sarif') != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: findings-${{ fromJSON(inputs.entry).device }}-${{ strategy.job-index }}
          path: findings.sarif
          overwrite: true
      - if: ${{ !cancelled() && hashFiles('findings.sarif') != '' }}
        uses: github/codeql-action/upload-sarif@v4
        continue-on-error: true  # A private repository may have no code scanning.
        with:
          sarif_file: findings.sarif

  card:
    needs: build
    if: fromJSON(inputs.entry).level == 'device'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(inputs.entry).builds }}
    runs-on: ${{ matrix.card_runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room on the disk
        env:
          DISK_GB: ${{ fromJSON(inputs.entry).disk_gb }}
        run: .ci/make-room "$DISK_GB"
      - if: env.KILN_SIGN != ''
        uses: sigstore/cosign-installer@v4.1.2
      - env:
          CANDIDATE: ${{ matrix.candidate }}
          JOB_TOKEN: ${{ github.token }}
          KILN_PASSWORD: ${{ secrets.KILN_PASSWORD }}
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
        # The device file is needed for `smoke.run`, whose command is never taken from an image.
        run: |
          .ci/kiln smoke --image "$KILN_REPO:$CANDIDATE" --require device --attach \
            ${KILN_IMAGES:+--images "$KILN_IMAGES"}

  promote:
    needs: [build, card]
    if: ${{ !cancelled() && needs.build.result == 'success' && needs.card.result != 'failure' }}
    runs-on: ${{ fromJSON(inputs.entry).runner }}
    permissions:
      contents: read
      packages: write
      id-token: write
      security-events: write
      actions: read
    # Two jobs at once could both take the same revision.
    concurrency: promote-${{ fromJSON(inputs.entry).device }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - if: env.KILN_SIGN != ''
        uses: sigstore/cosign-installer@v4.1.2
      - name: Install Grype and Syft
        if: env.SCAN == 'true'
        run: |
          .ci/install-scanners "$RUNNER_TEMP/scanners"
          echo "$RUNNER_TEMP/scanners" >> "$GITHUB_PATH"
      - env:
          CANDIDATES: ${{ fromJSON(inputs.entry).candidates }}
          JOB_TOKEN: ${{ github.token }}
          KILN_PASSWORD: ${{ secrets.KILN_PASSWORD }}
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
        run: |
          for tag in $CANDIDATES; do set -- "$@" "$KILN_REPO:$tag"; done
          # Only what this workflow's other jobs signed is relied on. A key can check its own signatures.
          [ "$KILN_SIGN" != keyless ] || set -- "$@" --issuer https://token.actions.githubusercontent.com \
            --identity "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/.github/workflows/device.yml@$GITHUB_REF"
          [ "$SCAN" != true ] || set -- "$@" --sarif findings.sarif
          .ci/kiln promote "$@" ${KILN_IMAGES:+--images "$KILN_IMAGES"}
      - if: ${{ !cancelled() && hashFiles('findings.sarif') != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: findings-${{ fromJSON(inputs.entry).device }}-promote
          path: findings.sarif
          overwrite: true
      - if: ${{ !cancelled() && hashFiles('findings.sarif') != '' }}
        uses: github/codeql-action/upload-sarif@v4
        continue-on-error: true  # A private repository may have no code scanning.
        with:
          sarif_file: findings.sarif
