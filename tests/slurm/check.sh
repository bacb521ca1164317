#!/bin/sh
# Runs deploy/slurm under Debian's Slurm, with stand-ins for pyxis and enroot: sudo check.sh GPUFL
#
# Slurm is unpacked and not installed. It runs in namespaces of its own, and has only loopback.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
if [ $$ != 1 ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    chmod 755 "$work"
    install -D "$1" "$work/root/usr/local/bin/gpufl"
    packages=$(apt-get install -s --no-install-recommends slurmd slurmctld slurm-client libslurm-dev |
        awk '$1 == "Inst" { print $2 }')
    cd "$work"
    for package in $packages; do
        apt-get download -qq -o APT::Sandbox::User=root "$package"
        dpkg -x "$package"_*.deb root
    done
    unshare --net --uts --ipc --pid --kill-child --mount-proc "$here/check.sh"
    exit
fi

work=$PWD
mount -t tmpfs none /run
mount -t tmpfs none /sys/fs/cgroup
mount -t tmpfs -o mode=755 none /var/lib
mkdir layers
mount -t tmpfs none layers
mkdir layers/etc layers/etc-work layers/usr layers/usr-work
mount -t overlay -o lowerdir=/etc,upperdir=layers/etc,workdir=layers/etc-work none /etc
mount -t overlay -o lowerdir=root/usr:/usr,upperdir=layers/usr,workdir=layers/usr-work none /usr
ln -sf slurmstepd-wlm /usr/sbin/slurmstepd
ip link set lo up
# getaddrinfo gives no IPv4 address to a host that has only 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
hostname localhost

rm -rf /etc/slurm /etc/enroot
mkdir -p /etc/slurm /run/slurm/state /run/slurm/spool
cc -shared -fPIC -o pyxis.so "$here/pyxis.c"
echo "required $work/pyxis.so $here/enroot.sh" >/etc/slurm/plugstack.conf
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurm.conf <<EOF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
TaskProlog=/etc/slurm/task-prolog.sh
NodeName=localhost NodeAddr=127.0.0.1
PartitionName=all Nodes=localhost Default=YES
EOF
"$here/../../deploy/slurm/install.sh"
slurmctld-wlm -D >slurmctld.log 2>&1 &
slurmd-wlm -D >slurmd.log 2>&1 &

# expect CASE OUTPUT SRUN_OPTION...: the task prints its variables, and how many shims it has loaded.
expect() {
    name=$1 expected=$2
    shift 2
    rm -rf image
    mkdir -p image/usr image/dev image/proc
    cp -P /bin /lib /lib64 image
    # shellcheck disable=SC2016
    found=$(timeout 60 srun --quiet --chdir / "$@" /bin/sh -c \
        'echo "${CUDA_INJECTION64_PATH-none} ${NVTX_INJECTION64_PATH-none} ${LD_PRELOAD-none}"
         LD_PRELOAD=${CUDA_INJECTION64_PATH-} grep -m 1 -c gpufl_cupti /proc/self/maps; true' \
        2>srun.log | xargs)
    if [ "$found" != "$expected" ]; then
        tail slurmctld.log slurmd.log srun.log
        echo "FAILED: $name: expected '$expected', and found '$found'"
        exit 1
    fi
    echo "ok: $name"
}

shim=/var/lib/gpufl-shim/libgpufl_cupti_shim.so
container=--export=ALL,IMAGE=$work/image
expect "a container on a node that has no shim yet" "none none none 0" "$container"
expect "a user's task on that node" "none none none 0" --uid nobody
gpufl env >/dev/null
expect "a user's task" "$shim $shim $shim 1" --uid nobody
expect "a task with a preload of its own" "$shim $shim libm.so.6:$shim 1" --export=ALL,LD_PRELOAD=libm.so.6
expect "a container" "$shim $shim none 1" "$container"
expect "a container that inherits the preload" "$shim $shim $shim 1" "$container,LD_PRELOAD=$shim"
rm /etc/enroot/mounts.d/50-gpufl.fstab
expect "without the mounts, a container does not start" "" "$container"
