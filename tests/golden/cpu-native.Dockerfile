# Rendered by vllm-kiln for the device cpu-native. Edit its device.toml, not this file.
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
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_system.py", "apt=g++", "apt=ninja-build", "apt=patch"]

FROM base AS system
COPY --from=system-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === kernels ===
FROM system AS kernels-work
COPY kernels /inputs
COPY --from=downloads /downloads/vllm /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/compile_kernels.py", "avx2", "avx512"]

FROM system AS kernels
COPY --from=kernels-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === dependencies ===
FROM kernels AS dependencies-work
COPY dependencies /inputs
COPY --from=downloads /downloads/dependencies /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "dependencies", "torch", "torchvision"]

FROM kernels AS dependencies
COPY --from=dependencies-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === vllm ===
FROM dependencies AS vllm-work
COPY vllm /inputs
COPY --from=downloads /downloads/vllm /kiln-downloads
RUN ["python", "-B", "/inputs/stage_changes.py", "python", "-B", "/inputs/install_packages.py", "vllm", "0.32.0+cpu", "VLLM_TARGET_DEVICE=empty"]

FROM dependencies AS vllm
COPY --from=vllm-work /staged /
RUN xargs --null rm -rf -- /.removed < /.removed

# === model-info ===
COPY model-info /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "sh", "-c", "env python -B /inputs/fill_model_info.py /opt/kiln/modelinfos"]

# === patches ===
COPY patches /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches", "apply", "/inputs/plan.json"]

# === plugin ===
COPY plugin /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_plugin.py", "10001:10001", "torch-pickler", "--inherited=torch-pickler", "cpu-kernel-choice", "--inherited=cpu-kernel-choice", "--version=vllm=0.32.0"]

ENV HOME="/home/kiln" \
    VLLM_NO_USAGE_STATS="1" \
    VLLM_ENABLE_V1_MULTIPROCESSING="0" \
    VLLM_USE_V2_MODEL_RUNNER="0"
LABEL org.opencontainers.image.title="vllm-kiln cpu-native" \
      org.opencontainers.image.description="x86-64 with AVX2 or better, through vLLM's own C++ kernels" \
      org.opencontainers.image.version="0.32.0+cpu" \
      io.vllm-kiln.api-key="all-routes" \
      io.vllm-kiln.rehearsal="false" \
      io.vllm-kiln.device="cpu-native"
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["tini", "--", "python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
