# Rendered by vllm-kiln for the device cuda. Edit its device.toml, not this file.
ARG OS_IMAGE=debian:trixie-slim

# === downloads ===
# Only a plain `docker build` runs this stage: vllm-kiln downloads on the host instead.
# A kiln.toml placed in downloader/ gives it mirrors and a private CA.
FROM ${OS_IMAGE} AS downloads
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv
COPY downloader /downloader
WORKDIR /downloader
RUN python3 -m vllm_kiln.bootstrap /venv requirements.txt \
 && /venv/bin/python -m vllm_kiln.downloads.during_build /downloader /downloads

# === base ===
FROM ${OS_IMAGE} AS os
WORKDIR /home/kiln
ENV PATH=/opt/conda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8

FROM scratch AS base-inputs
COPY --from=downloads /downloads/base /downloads
COPY base /

FROM os AS base-work
COPY --from=base-inputs / /inputs
RUN ["sh", "/inputs/install_conda.sh", "--keep-headers"]

FROM os AS base
COPY --from=base-work /opt /opt

# === system ===
FROM scratch AS system-inputs
COPY system /

FROM base AS system-work
COPY --from=system-inputs / /inputs
RUN ["python", "-B", "/inputs/stage_everything.py", "python", "-B", "/inputs/install_system.py", "apt=g++"]

FROM base AS system
COPY --from=system-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === dependencies ===
FROM scratch AS dependencies-inputs
COPY --from=downloads /downloads/dependencies /downloads
COPY dependencies /

FROM system AS dependencies-work
COPY --from=dependencies-inputs / /inputs
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_dependencies.py"]

FROM system AS dependencies
COPY --from=dependencies-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === vllm ===
FROM scratch AS vllm-inputs
COPY --from=downloads /downloads/vllm /downloads
COPY vllm /

FROM dependencies AS vllm-work
COPY --from=vllm-inputs / /inputs
RUN ["python", "-B", "/inputs/stage_changes.py", "env", "python", "-B", "/inputs/install_vllm.py", "0.32.0"]

FROM dependencies AS vllm
COPY --from=vllm-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === patches ===
FROM scratch AS patches-inputs
COPY patches /

FROM vllm AS patches
COPY --from=patches-inputs / /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches", "apply", "/inputs/plan.json"]

# === plugin ===
FROM scratch AS plugin-inputs
COPY plugin /

FROM patches AS plugin
COPY --from=plugin-inputs / /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_plugin.py", "10001:10001", "torch-pickler", "--inherited=torch-pickler", "--version=vllm=0.32.0"]

ENV HOME=/home/kiln \
    VLLM_USE_FLASHINFER_SAMPLER="0" \
    VLLM_ALLREDUCE_USE_FLASHINFER="0" \
    VLLM_USE_DEEP_GEMM="0" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib64"
LABEL org.opencontainers.image.title="vllm-kiln cuda" \
      org.opencontainers.image.description="NVIDIA GPUs, with vLLM's official wheel" \
      org.opencontainers.image.version="0.32.0" \
      io.vllm-kiln.rehearsal=false \
      io.vllm-kiln.device="cuda"
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["tini", "--", "python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
