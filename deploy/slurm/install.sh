#!/bin/sh
# Installs the task prolog on this node, with the mounts that pyxis jobs need to find it.
set -eu
here=$(dirname "$0")
prolog=/etc/slurm/task-prolog.sh
if [ -e $prolog ] && ! grep -q 'gpufl env' $prolog; then
    echo "$prolog is not gpufl's. Add the lines of $here/task-prolog.sh to its end, and run this again" >&2
    exit 1
fi
install -D -m 644 "$here/gpufl.fstab" "${ENROOT_SYSCONF_PATH:-/etc/enroot}/mounts.d/50-gpufl.fstab"
if [ ! -e $prolog ]; then
    install -D -m 755 "$here/task-prolog.sh" $prolog
elif ! cmp -s "$here/task-prolog.sh" $prolog; then
    echo "Kept $prolog, which differs from $here/task-prolog.sh" >&2
fi
