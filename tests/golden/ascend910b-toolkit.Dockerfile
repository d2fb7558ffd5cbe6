# Rendered by vllm-kiln for the device ascend910b-toolkit. Edit its device.toml, not this file.
ARG OS_IMAGE=debian:trixie-slim
ARG BASE_IMAGE="quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.12"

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
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "bash", "-c", ". /inputs/base-environment.sh; exec \"$(type -aP python3 python | grep -vm1 ^/opt/kiln/)\" \"$@\"", "python", "-B", "/inputs/adopt_base.py", "torch", "torch-npu", "torchvision", "triton-ascend", "vllm", "vllm-ascend"]

# === system ===
FROM start AS system-work
COPY system /inputs
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_system.py", "apt=clang-15", "apt=g++", "apt=libnuma-dev", "apt=numactl", "dnf=clang", "dnf=gcc-c++", "dnf=numactl", "dnf=numactl-devel"]

FROM start AS system
COPY --from=system-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === dependencies ===
FROM system AS dependencies-work
COPY dependencies /inputs
COPY --from=downloads /downloads/dependencies /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "dependencies", "torch", "torch-npu", "torchvision", "triton-ascend", "vllm", "vllm-ascend"]

FROM system AS dependencies
COPY --from=dependencies-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === vllm ===
FROM dependencies AS vllm-work
COPY vllm /inputs
COPY --from=downloads /downloads/vllm /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "vllm", "0.23.0+empty", "VLLM_TARGET_DEVICE=empty"]

FROM dependencies AS vllm
COPY --from=vllm-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === step-1 ===
FROM vllm AS step-1-work
COPY step-1 /inputs
COPY --from=downloads /downloads/step-1 /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "step"]

FROM vllm AS step-1
COPY --from=step-1-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === step-2 ===
FROM step-1 AS step-2-work
COPY step-2 /inputs
COPY --from=downloads /downloads/step-2 /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "step"]

FROM step-1 AS step-2
COPY --from=step-2-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === step-3 ===
FROM step-2 AS step-3-work
COPY step-3 /inputs
COPY --from=downloads /downloads/step-3 /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "step"]

FROM step-2 AS step-3
COPY --from=step-3-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === step-4 ===
COPY step-4 /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_packages.py", "script"]

# === model-info ===
COPY model-info /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "sh", "-c", "env python -B /inputs/fill_model_info.py /opt/kiln/modelinfos"]

# === patches ===
COPY patches /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches", "apply", "/inputs/plan.json"]

# === plugin ===
COPY plugin /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_plugin.py", "0:0", "ascend-cuda-aliases", "--inherited=ascend-cuda-aliases", "torch-pickler", "--inherited=torch-pickler", "--version=vllm=0.23.0"]

ENV HOME="/home/kiln" \
    VLLM_NO_USAGE_STATS="1" \
    SOC_VERSION="ascend910b1" \
    TASK_QUEUE_ENABLE="1"
LABEL org.opencontainers.image.title="vllm-kiln ascend910b-toolkit" \
      org.opencontainers.image.description="Huawei Ascend 910B (Atlas A2), from the CANN toolkit base" \
      org.opencontainers.image.version="0.23.0+empty" \
      io.vllm-kiln.api-key="all-routes" \
      io.vllm-kiln.rehearsal="false" \
      io.vllm-kiln.device="ascend910b-toolkit"
USER 0:0
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
