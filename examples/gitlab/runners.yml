# This suits shell runners and Docker-in-Docker, also in one pipeline. A shell runner ignores `image` and `services`.

# For jobs that need only Python 3.10+ and git.
.kiln-python:
  image: condaforge/miniforge3:26.9.4-0

# For jobs that build or test an image.
.kiln-engine:
  extends: .kiln-python
  services:
    - name: docker:28-dind
      alias: docker
  variables:
    DOCKER_TLS_CERTDIR: /certs
    GIT_DEPTH: "0"  # The history puts releases in order.
  before_script:
    # A shell runner has its own programs and engine.
    - &programs |
      if [ "$CI_DISPOSABLE_ENVIRONMENT" = true ]; then
        mamba create --quiet --yes --prefix "$HOME/kiln-tools" docker-cli docker-buildx cosign=3.0
        mkdir -p "$HOME/.docker/cli-plugins"
        ln -sf "$HOME/kiln-tools/bin/docker-buildx" "$HOME/.docker/cli-plugins/"
        export PATH="$HOME/kiln-tools/bin:$PATH"
        if [ -z "$DOCKER_HOST" ]; then
          export DOCKER_HOST=tcp://docker:2376 DOCKER_TLS_VERIFY=1 DOCKER_CERT_PATH="$DOCKER_TLS_CERTDIR/client"
        fi
      fi

# For jobs that also publish or sign it. The child pipeline's jobs extend it.
.kiln:
  extends: .kiln-engine
  id_tokens:
    SIGSTORE_ID_TOKEN:
      aud: sigstore
  before_script:
    - *programs
    - |
      if [ "$KILN_SCAN" = true ]; then
        scanners=$CI_PROJECT_DIR.tmp/scanners
        .ci/install-scanners "$scanners"
        export PATH="$PATH:$scanners"
      fi
    # A job's own token ends with the job, so the parent cannot hand it down. No other registry may see it.
    - |
      if [ -z "$KILN_PASSWORD" ] && [ "${KILN_REPO%%/*}" = "$CI_REGISTRY" ]; then
        export KILN_USERNAME="$CI_REGISTRY_USER" KILN_PASSWORD="$CI_REGISTRY_PASSWORD"
      fi
