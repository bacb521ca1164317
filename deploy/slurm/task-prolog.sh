#!/bin/sh
# For slurm.conf: TaskProlog=/etc/slurm/task-prolog.sh
# Slurm adds the `export` lines that this prints to the task's environment. A prolog that fails
# cancels the task, so on a node without gpufl this prints nothing and succeeds.
folder=/var/lib/gpufl-shim
shim=$folder/libgpufl_cupti_shim.so
PATH=/usr/local/bin:/usr/bin gpufl env --shim-dir $folder 2>/dev/null && exit 0

# The container of a pyxis job has no gpufl, but gpufl.fstab mounts the shim in it. It is not
# preloaded, since an image whose C library cannot load it might then run no program at all.
if [ -r $shim ]; then
    echo "export CUDA_INJECTION64_PATH=$shim"
    echo "export NVTX_INJECTION64_PATH=$shim"
fi
exit 0
