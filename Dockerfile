# This image has never been built. torch's wheel brings the CUDA libraries, and the host the driver.
# The locked torch 2.13.0 is built for CUDA 13.0, so the host needs NVIDIA's driver 580 or newer.
#   docker build -t ftgpt:0.1.0 .
#   docker run --gpus all --shm-size 16g --stop-timeout 120 -v "$PWD:/work" ftgpt:0.1.0 train
FROM python:3.11-slim-bookworm

# g++ is for torch.compile. tini passes signals on, and reaps the workers of a dead fork server.
# curl is for a launch.on_event that calls a webhook.
# NCCL needs libibverbs and its providers for InfiniBand and RoCE, or it falls back to slow sockets.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl g++ tini libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.lock /src/
RUN pip install --no-cache-dir --requirement /src/requirements.lock
COPY . /src
RUN pip install --no-cache-dir --no-deps --no-build-isolation /src

# NVIDIA's container runtime reads these two to decide what to mount: the GPUs, CUDA and nvidia-smi.
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Some clusters, such as GKE, mount the driver here and do not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
ENV PATH=/usr/local/nvidia/bin:$PATH

# Prepared corpora and downloads go under HOME. On the mounted folder they outlive the container.
ENV HOME=/work
WORKDIR /work
ENTRYPOINT ["tini", "--", "ftgpt"]
CMD ["train"]
