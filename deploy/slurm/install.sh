#!/bin/sh
# Installs the task prolog on this node, and has enroot and Apptainer show the shim to their containers.
set -eu
here=$(dirname "$0")
prolog=/etc/slurm/task-prolog.sh
folder=/var/lib/gpufl-shim
enroot=${ENROOT_SYSCONF_PATH:-/etc/enroot}
gpu_files=${APPTAINER_CONFDIR:-/etc/apptainer}/nvliblist.conf

if [ -e $prolog ] && ! grep -Eq "gpufl env|$folder" $prolog; then
    echo "$prolog is not gpufl's. Add the lines of $here/task-prolog.sh to its end, and run this again" >&2
    exit 1
fi
install -D -m 644 "$here/gpufl.fstab" "$enroot/mounts.d/50-gpufl.fstab"
install -D -m 755 "$here/enroot-hook.sh" "$enroot/hooks.d/50-gpufl.sh"

# Apptainer mounts what this file lists for --nv, and skips what is missing. A `bind path` would be
# left out under --contain, and one from APPTAINER_BIND would fail builds and writable containers.
if [ ! -e "$gpu_files" ]; then
    echo "There is no $gpu_files. If Apptainer is elsewhere, set APPTAINER_CONFDIR and run this again" >&2
elif ! grep -qx $folder "$gpu_files"; then
    printf '\n%s\n' $folder >>"$gpu_files"
fi

if [ ! -e $prolog ]; then
    install -D -m 755 "$here/task-prolog.sh" $prolog
elif ! cmp -s "$here/task-prolog.sh" $prolog; then
    echo "Kept $prolog, which differs from $here/task-prolog.sh" >&2
fi
# slurm.conf names this link, which a pyxis job cannot hide with a mount of a folder.
ln -sf $prolog /.gpufl-task-prolog
