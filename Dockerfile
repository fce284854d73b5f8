# This image has never been built. torch's wheel brings the CUDA libraries, and the host the driver.
#   docker build -t ftgpt:0.1.0 .
#   docker run --gpus all --shm-size 16g --stop-timeout 120 -v "$PWD:/work" ftgpt:0.1.0 train
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler. tini passes signals on, and reaps the workers of a dead fork server.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.lock /src/
RUN pip install --no-cache-dir --requirement /src/requirements.lock
COPY . /src
RUN pip install --no-cache-dir --no-deps --no-build-isolation /src

# So that prepared corpora and downloads outlive the container.
ENV HOME=/work
WORKDIR /work
ENTRYPOINT ["tini", "--", "ftgpt"]
CMD ["train"]
