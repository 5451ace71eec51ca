# From the repository root:
#   docker build -f k8s/Dockerfile --target cuda -t REGISTRY/chronorec:cuda .
#   docker build -f k8s/Dockerfile --target cpu -t REGISTRY/chronorec:cpu .

# Any Debian image with Python 3.11, whose `python` and `pip` install into /usr/local.
ARG BASE_IMAGE=python:3.11-slim

# A pod can write only to /tmp, and Numba, Triton and CUDA keep their caches under HOME.
# torch and MLflow need a user name, which USER supplies for any user id.
FROM $BASE_IMAGE AS base
ENV HOME=/tmp USER=chronorec PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 MLFLOW_DISABLE_TELEMETRY=true
RUN useradd --uid 1000 --home-dir /tmp --no-create-home chronorec
WORKDIR /tmp

# The full MLflow, for its UI, and the drivers that the example server needs.
FROM base AS mlflow
RUN pip install 'mlflow>=3.19,<4' psycopg2-binary
USER 1000

# Chronorec without its dependencies. It is each target's last layer, so a source change rebuilds no other layer.
FROM base AS package
COPY . /source
RUN pip install --no-deps --prefix /package /source

FROM base AS chronorec-base
COPY pyproject.toml k8s/install_dependencies.sh /opt/chronorec/
COPY requirements /opt/chronorec/requirements
ENTRYPOINT ["python", "-m", "chronorec"]

# TORCH_INDEX may name a package index with CPU-only builds of torch, which are gigabytes smaller.
FROM chronorec-base AS cpu
ARG TORCH_INDEX
RUN sh /opt/chronorec/install_dependencies.sh --requirement requirements/cpu.txt
COPY --from=package /package /usr/local
USER 1000

# At run time, Triton compiles Python extensions in C, and torch.compile in C++.
FROM chronorec-base AS compiler
RUN header="$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" \
    && apt-get update \
    && apt-get install --yes --no-install-recommends g++ $(test -e "$header" || echo libpython3-dev) \
    && apt-get clean && rm -r /var/lib/apt/lists/*

# torch's wheels include CUDA and NCCL. The node provides the driver, which GKE mounts at /usr/local/nvidia.
FROM compiler AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN sh /opt/chronorec/install_dependencies.sh '.[cuda]'
COPY --from=package /package /usr/local
USER 1000
