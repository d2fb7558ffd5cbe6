# Copy this to .gitlab-ci.yml. docs/guides/ci.md lists the variables.
include:
  - local: examples/gitlab/runners.yml

variables:
  KILN_REPO: $CI_REGISTRY_IMAGE
  KILN_DEVICES: cpu

stages: [test, select, images]

tests:
  stage: test
  tags: [shell]  # The engine must reach the tests' servers on loopback, which Docker-in-Docker cannot.
  timeout: 90m
  variables:
    GIT_DEPTH: "0"  # The compatibility tests run the released code.
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - docker pull debian:trixie-slim
    - .ci/run

patches:
  extends: .kiln-python
  stage: test
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script:
    - |
      status=0
      for device in $(echo "$KILN_DEVICES" | tr , ' '); do
        .ci/vllm-kiln patches check --device "$device" --vllm latest ${KILN_IMAGES:+--images "$KILN_IMAGES"} || status=$?
      done
      exit "$status"

# This job runs the new release's code, so it gets no token.
upgrade:
  extends: .kiln-engine
  stage: test
  timeout: 3h
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script:
    - |
      status=0
      for device in $(echo "${KILN_UPGRADE_DEVICES:-$KILN_DEVICES}" | tr , ' '); do
        .ci/upgrade "$device" upgrades $KILN_UPGRADE_OPTIONS || status=$?
      done
      exit "$status"
  artifacts:
    when: always
    paths: [upgrades]

propose-upgrades:
  extends: .kiln-python
  stage: select
  needs: [upgrade]
  environment:  # Limit KILN_UPGRADE_TOKEN to it.
    name: upgrades
    action: prepare
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
      when: always  # One device's failure does not hold the others back.
  script:
    - .ci/propose-upgrades gitlab "$CI_PROJECT_URL.git" upgrades

.on-main:
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH && $CI_PIPELINE_SOURCE != "schedule"

select:
  extends: [.kiln-python, .on-main]
  stage: select
  script:
    - |
      if [ -z "$KILN_PASSWORD" ] && [ "${KILN_REPO%%/*}" = "$CI_REGISTRY" ]; then
        KILN_USERNAME=$CI_REGISTRY_USER KILN_PASSWORD=$CI_REGISTRY_PASSWORD
      fi
      set -- matrix --format gitlab --device "$KILN_DEVICES" ${KILN_IMAGES:+--images "$KILN_IMAGES"}
      # A pipeline that is started by hand builds every device.
      [ "$CI_PIPELINE_SOURCE" = web ] || set -- "$@" --repo "$KILN_REPO"
      [ -z "$KILN_USERNAME" ] || set -- "$@" --username "$KILN_USERNAME" --password-stdin
      printf %s "$KILN_PASSWORD" | .ci/vllm-kiln "$@" > images.yml
  artifacts:
    paths: [images.yml]

images:
  extends: .on-main
  stage: images
  trigger:
    strategy: depend
    include:
      - artifact: images.yml
        job: select
      - local: examples/gitlab/runners.yml
