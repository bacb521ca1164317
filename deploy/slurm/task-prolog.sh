#!/bin/sh
# For slurm.conf: TaskProlog=/etc/slurm/task-prolog.sh
# Slurm adds the `export` lines that this prints to the task's environment. A prolog that fails
# cancels the task, so on a node without gpufl this prints nothing and succeeds.
PATH=/usr/local/bin:/usr/bin gpufl env --shim-dir /var/lib/gpufl-shim 2>/dev/null || true
