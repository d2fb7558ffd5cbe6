# Rendered by vllm-kiln for the device cpu. Edit its device.toml, not this file.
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
FROM ${OS_IMAGE}
WORKDIR /home/kiln
ENV PATH="/opt/conda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
    LANG="C.UTF-8"

# === base ===
RUN --mount=source=base,target=/inputs --mount=type=tmpfs,target=/scratch \
    --mount=from=downloads,source=/downloads/base,target=/kiln-downloads \
    ["sh", "/inputs/install_conda.sh"]

# === dependencies ===
RUN --mount=source=dependencies,target=/inputs --mount=type=tmpfs,target=/scratch \
    --mount=from=downloads,source=/downloads/dependencies,target=/kiln-downloads \
    ["python", "-B", "/inputs/install_packages.py", "dependencies", "torch", "torchvision"]

# === vllm ===
RUN --mount=source=vllm,target=/inputs --mount=type=tmpfs,target=/scratch \
    --mount=from=downloads,source=/downloads/vllm,target=/kiln-downloads \
    ["python", "-B", "/inputs/install_packages.py", "vllm", "0.36.0+cpu", "VLLM_TARGET_DEVICE=empty"]

# === patches ===
RUN --mount=source=patches,target=/inputs --mount=type=tmpfs,target=/scratch \
    ["env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches", "apply", "/inputs/plan.json"]

# === plugin ===
RUN --mount=source=plugin,target=/mnt \
    ["sh", "-c", "rm -rf /inputs /scratch /kiln-downloads /kiln-site.json && ln -s /mnt /inputs && \"$@\" && rm /inputs", "sh", "python", "-B", "/inputs/install_plugin.py", "10001:10001", "torch-pickler", "--inherited=torch-pickler", "--version=vllm=0.36.0"]

ENV HOME="/home/kiln" \
    VLLM_NO_USAGE_STATS="1" \
    KILN_PORTABLE="1"
LABEL org.opencontainers.image.title="vllm-kiln cpu" \
      org.opencontainers.image.description="Any x86-64 CPU, through the portable kernels" \
      org.opencontainers.image.version="0.36.0+cpu" \
      io.vllm-kiln.api-key="all-routes" \
      io.vllm-kiln.rehearsal="false" \
      io.vllm-kiln.device="cpu"
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["tini", "--", "python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
