#!/bin/sh
# For slurm.conf: TaskProlog=/.gpufl-task-prolog
# Slurm adds the `export` lines that this prints to the task's environment. A prolog that fails cancels
# the task, and for a pyxis job it runs in the container. So this starts no program, and always succeeds.
#
# It does not set LD_PRELOAD, as `gpufl env` does. That would follow the job into containers and onto
# hosts that cannot load the shim, where every program would fail or complain.
shim=/var/lib/gpufl-shim/libgpufl_cupti_shim.so

case ${GPUFL_OPT_OUT-} in
"" | 0 | [Ff][Aa][Ll][Ss][Ee] | [Nn][Oo] | [Oo][Ff][Ff]) ;;
*) shim= ;;
esac

# offer VARIABLE VALUE: a job that names another tool keeps it. Apptainer's copy outlives --cleanenv.
offer() {
    if [ "$2" = "$shim" ]; then
        printf 'export %s=%s\n' "$1" "$shim" "APPTAINERENV_$1" "$shim"
    fi
}

if [ -r "$shim" ] && [ "${CUDA_INJECTION64_PATH-$shim}" = "$shim" ]; then
    offer CUDA_INJECTION64_PATH "${APPTAINERENV_CUDA_INJECTION64_PATH-$shim}"
    offer NVTX_INJECTION64_PATH "${NVTX_INJECTION64_PATH-$shim}"
fi
exit 0
