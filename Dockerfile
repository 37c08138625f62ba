# NVIDIA's Triton, with its stock TensorRT backend. The `container` extra names this release's TensorRT.
FROM nvcr.io/nvidia/tritonserver:25.12-py3 AS nvidia

ENV PATH=/opt/matchserve/bin:${PATH}
COPY . /src
# TensorRT's bindings come without libraries, so the builder and the backend both load the image's own.
RUN virtualenv /opt/matchserve \
    && pip install --no-cache-dir "/src[container]" \
    && ln -s tensorrt_bindings /opt/matchserve/lib/python3.12/site-packages/tensorrt \
    && python /src/deploy/check_tensorrt.py

ENTRYPOINT ["matchserve"]

# Everything from pip. This is the Triton and the engine that we test, with only the Python backend.
FROM python:3.12-slim-bookworm AS pip

# rtx for an NVIDIA GPU, cpu without one.
ARG EXTRA=rtx
COPY . /src
RUN pip install --no-cache-dir "/src[${EXTRA}]"

ENTRYPOINT ["matchserve"]

FROM pip AS bench

RUN matchserve bench --install

# The last stage is what `docker build` makes unless it is given a target.
FROM pip
