# Rendered by vllm-kiln for the device ascend910b. Edit its device.toml, not this file.
ARG BASE_IMAGE="quay.io/ascend/vllm-ascend:v0.23.0"

FROM ${BASE_IMAGE} AS start
SHELL ["/bin/sh", "-c"]
WORKDIR /home/kiln
ENV PATH="/opt/kiln/bin:${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}"
USER root

# === base ===
COPY base /inputs
RUN ["sh", "-c", "\"$@\" && rm -rf /inputs", "sh", "bash", "-c", ". /inputs/base-environment.sh; exec \"$(type -aP python3 python | grep -vm1 ^/opt/kiln/)\" \"$@\"", "python", "-B", "/inputs/adopt_base.py", "torch", "torch-npu", "torchvision", "triton-ascend", "vllm", "vllm-ascend"]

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
    VLLM_NO_USAGE_STATS="1"
LABEL org.opencontainers.image.title="vllm-kiln ascend910b" \
      org.opencontainers.image.description="Huawei Ascend 910B (Atlas A2), on Huawei's ready image" \
      org.opencontainers.image.version="0.23.0" \
      io.vllm-kiln.api-key="all-routes" \
      io.vllm-kiln.rehearsal="false" \
      io.vllm-kiln.device="ascend910b"
USER 0:0
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m CMD ["python", "-m", "vllm_kiln_plugin.healthcheck"]
ENTRYPOINT ["python", "-m", "vllm_kiln_plugin.entrypoint"]
CMD []
