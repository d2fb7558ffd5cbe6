# Rendered by vllm-kiln for the device metax. Edit its device.toml, not this file.
ARG BASE_IMAGE="cr.metax-tech.com/public-ai-release/maca/vllm-metax:0.29.0-maca.ai3.9.0.9-torch2.10-py310-ubuntu24.04-amd64"

FROM ${BASE_IMAGE} AS start
SHELL ["/bin/sh", "-c"]
WORKDIR /home/kiln
ENV PATH="/opt/kiln/bin:${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}"
USER root

# === base ===
COPY base /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "bash", "-c", ". /inputs/base-environment.sh; exec \"$(type -aP python3 python | grep -vm1 ^/opt/kiln/)\" \"$@\"", "python", "-B", "/inputs/adopt_base.py", "torch", "torchvision", "triton*", "mcoplib", "vllm", "vllm-metax"]

# === model-info ===
COPY model-info /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "sh", "-c", "env python -B /inputs/fill_model_info.py /opt/kiln/modelinfos"]

# === patches ===
COPY patches /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches", "apply", "/inputs/plan.json"]

# === plugin ===
COPY plugin /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "python", "-B", "/inputs/install_plugin.py", "0:0", "torch-pickler", "--inherited=torch-pickler", "--version=vllm=0.29.0"]

ENV HOME="/home/kiln" \
    VLLM_NO_USAGE_STATS="1"
LABEL org.opencontainers.image.title="vllm-kiln metax" \
      org.opencontainers.image.description="MetaX C500 series, on MetaX's ready image" \
      org.opencontainers.image.version="0.29.0" \
      io.vllm-kiln.api-key="all-routes" \
      io.vllm-kiln.rehearsal="false" \
      io.vllm-kiln.device="metax"
USER 0:0
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
