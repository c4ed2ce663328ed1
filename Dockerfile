# docker build -t phalanx .                       for NVIDIA GPUs
# docker build -t phalanx --build-arg TORCH_BACKEND=cu126 .      for drivers older than 580
# docker build -t phalanx:cpu --target cpu .      for CPUs, without CUDA's gigabytes
# docs/sagemaker.md describes the image.

FROM python:3.12-slim AS base
RUN pip install --no-cache-dir uv && mkdir -p /opt/ml/model
# There is no USER line, since SageMaker expects root. Elsewhere, run it with --user phalanx.
RUN groupadd --gid 10001 phalanx && useradd --uid 10001 --gid 10001 --create-home --no-log-init phalanx
# SageMaker kills a container 30 s after asking it to stop.
ENV MODEL_STORE=/opt/ml/model
ENV PHALANX_HOSTNAME=0.0.0.0
ENV GRACEFUL_TERMINATION_TIMEOUT=25
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080 50051
ENTRYPOINT ["phalanx"]
CMD ["serve"]

FROM base AS cpu
RUN --mount=target=/source \
    uv pip install --system --no-cache --compile-bytecode --torch-backend cpu \
    -c /source/constraints.txt '/source[onnx,s3,transformers]'

# torch's wheels bring CUDA's libraries, and the container runtime brings the driver. Triton needs a C compiler.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# Unset, it is PyPI's torch, which is built for CUDA 13.
ARG TORCH_BACKEND
RUN --mount=target=/source \
    uv pip install --system --no-cache --compile-bytecode ${TORCH_BACKEND:+--torch-backend $TORCH_BACKEND} \
    -c /source/constraints.txt '/source[s3,transformers]'
