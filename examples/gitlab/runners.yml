# What every job needs: Python 3.10+, git and a Docker engine on the same machine, as a shell runner gives.
.kiln:
  before_script:
    # A job's own token ends with the job, so it cannot be handed down from the parent pipeline.
    - export KILN_USERNAME="${KILN_USERNAME:-$CI_REGISTRY_USER}" KILN_PASSWORD="${KILN_PASSWORD:-$CI_REGISTRY_PASSWORD}"
