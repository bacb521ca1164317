#!/bin/sh
# For enroot's hooks.d. `enroot start` gives its container none of the job's variables, so this passes
# on those that name gpufl's shim. A hook that fails stops the container, so it always succeeds.
shim=/var/lib/gpufl-shim/libgpufl_cupti_shim.so
if [ "${CUDA_INJECTION64_PATH-}" = $shim ] && ! grep -Eq '^(CUDA|NVTX)_INJECTION64_PATH=' "$ENROOT_ENVIRON"; then
    env | grep -Ex "(CUDA|NVTX)_INJECTION64_PATH=$shim|GPUFL_OPT_OUT=.*" >>"$ENROOT_ENVIRON"
fi
exit 0
