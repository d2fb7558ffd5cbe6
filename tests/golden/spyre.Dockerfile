# Rendered by vllm-kiln for the device spyre. Edit its device.toml, not this file.
ARG OS_IMAGE=debian:trixie-slim
ARG BASE_IMAGE="quay.io/ibm-aiu/spyre-runtime:latest"

# Only a plain `docker build` runs this stage: vllm-kiln downloads on the host instead.
# A kiln.toml placed in downloader/ gives it mirrors and a private CA.
FROM ${BASE_IMAGE} AS probe
USER root
COPY base /inputs
RUN ["bash", "-c", ". /inputs/base-environment.sh; exec \"$(type -aP python3 python | grep -vm1 ^/opt/kiln/)\" \"$@\" > /base.json", "python", "/inputs/probe_base.py"]

FROM ${OS_IMAGE} AS downloads
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv
COPY --from=probe /base.json /
COPY downloader /downloader
WORKDIR /downloader
RUN python3 -m vllm_kiln.bootstrap /venv requirements.txt \
 && /venv/bin/python -m vllm_kiln.building.downloads /downloader /downloads

FROM ${BASE_IMAGE} AS start
SHELL ["/bin/sh", "-c"]
WORKDIR /home/kiln
ENV PATH="/opt/kiln/bin:${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}"
USER root

# === base ===
COPY base /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "bash", "-c", ". /inputs/base-environment.sh; exec \"$(type -aP python3 python | grep -vm1 ^/opt/kiln/)\" \"$@\"", "python", "-B", "/inputs/adopt_base.py", "torch", "torch-sendnn"]

# === dependencies ===
FROM start AS dependencies-work
COPY dependencies /inputs
COPY --from=downloads /downloads/dependencies /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "dependencies", "torch", "torch-sendnn"]

FROM start AS dependencies
COPY --from=dependencies-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === vllm ===
FROM dependencies AS vllm-work
COPY vllm /inputs
COPY --from=downloads /downloads/vllm /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "vllm", "0.28.0+empty", "VLLM_TARGET_DEVICE=empty"]

FROM dependencies AS vllm
COPY --from=vllm-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === model-info ===
COPY model-info /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "sh", "-c", "env python -B /inputs/fill_model_info.py /opt/kiln/modelinfos"]

# === patches ===
COPY patches /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches", "apply", "/inputs/plan.json"]

# === files ===
COPY files /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_files.py", "10001:10001"]

# === plugin ===
COPY plugin /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_plugin.py", "10001:10001", "torch-pickler", "--inherited=torch-pickler", "--version=vllm=0.28.0"]

ENV HOME="/home/kiln" \
    VLLM_NO_USAGE_STATS="1" \
    DISTRIBUTED_STRATEGY_IGNORE_MODULES="WordEmbedding,Embedding" \
    FLEX_COMPUTE="SENTIENT" \
    FLEX_DEVICE="PF" \
    MASTER_ADDR="localhost" \
    MASTER_PORT="12355" \
    SENDNN_INFERENCE_SIMPLE_COMPILE_BACKEND="eager" \
    TORCH_SENDNN_CACHE_ENABLE="1" \
    TORCH_SENDNN_CACHE_DIR="/home/kiln/.cache/vllm/sendnn"
LABEL org.opencontainers.image.title="vllm-kiln spyre" \
      org.opencontainers.image.description="IBM Spyre, with IBM's plugin on its runtime image" \
      org.opencontainers.image.version="0.28.0+empty" \
      io.vllm-kiln.api-key="all-routes" \
      io.vllm-kiln.rehearsal="false" \
      io.vllm-kiln.device="spyre"
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
