# One image for every Ray node and the control plane. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t paceline:0.1.0 .
#
# CUDA's libraries come as wheels, so the base needs none. The host supplies the driver.
FROM python:3.12-slim-bookworm

# Triton compiles its launchers at run time. KubeRay's probes use wget where `rayVersion` is unset.
# Without the verbs library and its providers, NCCL silently takes TCP in place of InfiniBand or RoCE.
RUN apt-get update && \
    apt-get install --yes --no-install-recommends g++ wget libibverbs1 ibverbs-providers && \
    rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --user-group --create-home paceline && install -d -o paceline -g paceline /shared

# No virtual environment: a login shell, which KubeRay can be set to use, would drop it from PATH.
WORKDIR /opt/paceline
COPY pyproject.toml constraints.txt overrides.txt ./
# Bytecode is compiled now because the image's user could not save it, and every actor would start slowly.
RUN --mount=type=cache,target=/root/.cache \
    python -m pip install --quiet uv==0.13.15 && \
    uv pip install --quiet --python "$(command -v python)" --compile-bytecode \
        --constraints constraints.txt --overrides overrides.txt --requirements pyproject.toml \
        --extra vllm --extra s3

COPY README.md LICENSE ./
COPY paceline paceline
COPY protocol protocol
COPY workers workers
COPY services services
COPY examples examples
RUN uv pip install --quiet --python "$(command -v python)" --compile-bytecode \
        --no-cache --no-deps --no-build-isolation . && \
    rm -rf build paceline.egg-info paceline protocol workers services

# By number, so that Kubernetes can tell that it is not root.
USER 1000:1000
WORKDIR /home/paceline
# Even with usage statistics off, Ray asks cloud metadata addresses unless this file exists, and reports once.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# All nodes share one download of each model.
ENV HF_HOME=/shared/huggingface
# FlashInfer's kernels need nvcc, which the image lacks. Jobs avoid them anyway; this is for `vllm serve`.
ENV VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_ALLREDUCE_USE_FLASHINFER=0
# Some Kubernetes device plugins mount the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 8700
CMD ["paceline", "serve", "--host", "0.0.0.0", "--port", "8700", "--state", "/shared/service"]
