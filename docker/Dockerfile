# From the repository's root:
#
#   docker build -f docker/Dockerfile --target cpu -t millrace:cpu .
#   docker build -f docker/Dockerfile --target cuda -t millrace:cuda .
#
# The three images must be of one Debian release, so that what is copied between them finds its glibc.
ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot
ARG PYTHON_IMAGE=python:3.13-slim-bookworm

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out && mkdir /out/data && rm -rf target

FROM ${RUNTIME_IMAGE} AS cpu
COPY --from=build /out/bin/millrace /usr/local/bin/millrace
COPY --from=build /source/LICENSE /usr/share/doc/millrace/LICENSE
# A new volume takes its owner from this folder.
COPY --from=build --chown=65532:65532 /out/data /data
# So that models outlast a container that was run without -v.
VOLUME /data
USER 65532:65532
ENV MILLRACE_LISTEN=0.0.0.0:8000 MILLRACE_DATA_DIR=/data
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=10s --start-period=2m CMD ["millrace", "ready"]
ENTRYPOINT ["millrace"]
CMD ["serve"]

# NVIDIA's wheels, less what is never loaded. The container toolkit brings the driver.
FROM ${PYTHON_IMAGE} AS cuda-libraries
COPY docker/cuda-requirements.txt .
RUN pip install --no-cache-dir --no-deps --target /wheels -r cuda-requirements.txt \
    && mkdir /cuda \
    && find /wheels -regextype egrep -regex '.*/lib(nvrtc.*|cublasLt|cudnn.*|nccl)\.so\..*' \
        ! -name '*.alt.*' ! -name 'libcudnn_adv.*' -exec mv -t /cuda {} + \
    && cp -L /usr/lib/*-linux-gnu/libz.so.1 /cuda \
    && rm -rf /wheels

FROM cpu AS cuda
COPY --from=cuda-libraries /cuda /opt/cuda
ENV LD_LIBRARY_PATH=/opt/cuda:/usr/local/nvidia/lib64 MILLRACE_DEVICE=cuda \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute

# The default target.
FROM cpu
