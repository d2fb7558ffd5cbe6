# The same stack as the `cpu` device, as a careful engineer writes it by hand. The benchmark adds to this folder
# micromamba, the pinned versions, the patches and the plugin. The `site` secret holds this machine's mirrors.
ARG OS_IMAGE=debian:trixie-slim
FROM ${OS_IMAGE}
ENV PATH=/opt/conda/bin:$PATH LANG=C.UTF-8 PIP_NO_CACHE_DIR=1

RUN --mount=type=secret,id=site . /run/secrets/site \
 && apt-get update && apt-get install --yes --no-install-recommends patch && rm -rf /var/lib/apt/lists/*

COPY conda.txt /tmp/
RUN --mount=type=secret,id=site --mount=type=secret,id=ca --mount=source=micromamba,target=/usr/bin/micromamba \
    . /run/secrets/site \
 && micromamba create --yes --quiet --root-prefix /tmp/mamba --prefix /opt/conda --channel "$CHANNEL" --file /tmp/conda.txt \
 && rm -rf /tmp/mamba /root/.cache /root/.conda

# Frozen and with --no-deps, which keeps CUDA's triton out and conda's torch in.
COPY requirements.txt /tmp/
RUN --mount=type=secret,id=site --mount=type=secret,id=ca . /run/secrets/site \
 && pip install --quiet --no-deps --requirement /tmp/requirements.txt

ARG VLLM
RUN --mount=type=secret,id=site --mount=type=secret,id=ca . /run/secrets/site \
 && VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE="$VLLM" \
    pip install --quiet --no-deps --no-build-isolation --no-binary vllm "vllm==$VLLM"

RUN --mount=source=patches,target=/patches cd /opt/conda/lib/python3.12/site-packages \
 && for file in /patches/*.patch; do patch --strip=1 --input "$file" || exit 1; done \
 && python -m compileall -q vllm

RUN --mount=source=plugin,target=/plugin \
    pip install --quiet --no-deps --no-build-isolation /plugin && echo vllm:x:10001:10001::/tmp:/bin/sh >> /etc/passwd

ENV KILN_PORTABLE=1
USER vllm
EXPOSE 8000
ENTRYPOINT ["tini", "--", "vllm", "serve"]
