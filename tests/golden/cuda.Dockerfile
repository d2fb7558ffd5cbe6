# Rendered by vllm-kiln for the device cuda. Edit its device.toml, not this file.
ARG OS_IMAGE=debian:trixie-slim

# Only a plain `docker build` runs this stage: vllm-kiln downloads on the host instead.
# A kiln.toml placed in downloader/ gives it mirrors and a private CA.
FROM ${OS_IMAGE} AS downloads
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv
COPY downloader /downloader
WORKDIR /downloader
RUN python3 -m vllm_kiln.bootstrap /venv requirements.txt \
 && /venv/bin/python -m vllm_kiln.building.downloads /downloader /downloads

# Debian. The step `base` adds Python and PyTorch from conda-forge.
FROM ${OS_IMAGE} AS start
WORKDIR /home/kiln
ENV PATH="/opt/conda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
    LANG="C.UTF-8"

# === base ===
FROM start AS base-work
COPY base /inputs
COPY --from=downloads /downloads/base /kiln-downloads
RUN ["sh", "/inputs/install_conda.sh", "--keep-headers"]

FROM start AS base
COPY --from=base-work /opt/conda /opt/conda
COPY --from=base-work /opt/kiln /opt/kiln

# === system ===
FROM base AS system-work
COPY system /inputs
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_system.py", "apt=g++"]

FROM base AS system
COPY --from=system-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === dependencies ===
FROM system AS dependencies-work
COPY dependencies /inputs
COPY --from=downloads /downloads/dependencies /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "dependencies"]

FROM system AS dependencies
COPY --from=dependencies-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === vllm ===
FROM dependencies AS vllm-work
COPY vllm /inputs
COPY --from=downloads /downloads/vllm /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "vllm", "0.36.0"]

FROM dependencies AS vllm
COPY --from=vllm-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === setup-1 ===
COPY setup-1 /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_packages.py", "script"]

# === model-info ===
COPY model-info /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "sh", "-c", "env LD_LIBRARY_PATH=\"/usr/local/nvidia/lib64\" python -B /inputs/fill_model_info.py /opt/kiln/modelinfos"]

# === patches ===
COPY patches /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches", "apply", "/inputs/plan.json"]

# === plugin ===
COPY plugin /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_plugin.py", "10001:10001", "torch-pickler", "--inherited=torch-pickler", "--version=vllm=0.36.0"]

ENV HOME="/home/kiln" \
    VLLM_NO_USAGE_STATS="1" \
    CUDA_HOME="/usr/local/cuda" \
    VLLM_USE_FLASHINFER_SAMPLER="0" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib64"
LABEL org.opencontainers.image.title="vllm-kiln cuda" \
      org.opencontainers.image.description="NVIDIA GPUs, with vLLM's official wheel" \
      org.opencontainers.image.version="0.36.0" \
      io.vllm-kiln.api-key="all-routes" \
      io.vllm-kiln.rehearsal="false" \
      io.vllm-kiln.device="cuda"
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["tini", "--", "python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
