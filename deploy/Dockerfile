# cargo xtask package && docker build -f deploy/Dockerfile -t gpufl:0.1.0 target/package
FROM debian:12-slim
COPY gpufl_*.deb /tmp/
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates /tmp/gpufl_*.deb \
    && rm -r /tmp/gpufl_*.deb /var/lib/apt/lists/*
# NVIDIA's container runtime then lends it NVML, for device metrics.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENTRYPOINT ["gpufl"]
CMD ["agent", "--store", "/var/lib/gpufl"]
