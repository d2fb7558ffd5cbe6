FROM registry.example/team/vllm:1 AS serving
ARG FLAVOUR
ENV FLAVOUR=$FLAVOUR
