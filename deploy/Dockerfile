# Build from the root of the clone: docker build --file deploy/Dockerfile --tag lmloom .
# This file has never been built. PyPI's torch brings CUDA's libraries, so the image serves CPUs and NVIDIA GPUs.
FROM python:3.11-slim

# Git is for DVC. DeepSpeed compiles its CPU operators on first use.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git \
    && rm -rf /var/lib/apt/lists/* \
    && git config --system --add safe.directory /project

COPY . /opt/lmloom
RUN pip install --no-cache-dir --constraint /opt/lmloom/constraints.txt "/opt/lmloom[deepspeed,tensorboard,wandb]"

ENV DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
WORKDIR /project
CMD ["lmloom", "up"]
