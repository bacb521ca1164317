#!/bin/sh
# Runs deploy/slurm and an agent under Debian's Slurm: sudo check.sh GPUFL APPTAINER [ENROOT]
#
# APPTAINER is conda-forge's environment of it. ENROOT is a tree in which enroot and pyxis are installed,
# with usr/lib/slurm/spank_pyxis.so and etc/enroot. Without it, stand-ins take their place.
# Slurm is unpacked and not installed. It runs in namespaces of its own, and has only loopback.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
if [ $$ != 1 ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    chmod 755 "$work"
    install -D "$1" "$work/root/usr/local/bin/gpufl"
    ln -s "$(realpath "$2")" "$work/apptainer"
    [ $# = 2 ] || cp -r "$3/." "$work/root"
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
# install.sh makes a link in /, so that is a folder of this namespace too.
mkdir top
mount -t tmpfs -o mode=755 none top
for entry in /*; do
    if [ -L "$entry" ]; then
        cp -P "$entry" top
    elif [ -d "$entry" ]; then
        mkdir "top$entry"
        mount --rbind "$entry" "top$entry"
    fi
done
pivot_root top top/mnt
cd "$work"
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
if [ -e /usr/lib/slurm/spank_pyxis.so ]; then
    cp -r root/etc/enroot /etc
    echo "required /usr/lib/slurm/spank_pyxis.so" >/etc/slurm/plugstack.conf
    # shellcheck disable=SC2016
    printf 'ENROOT_%s_PATH /run/enroot/%s-$(id -u)\n' RUNTIME run DATA data CACHE cache >/etc/enroot/enroot.conf
    mkdir -m 1777 /run/enroot
    ln -s "$work/apptainer/bin/unsquashfs" /usr/bin/
    pyxis=--container-image=$work/image.sqsh
    hiding="$pyxis --container-mounts=$work/image/tmp:/etc/slurm"
else
    cc -shared -fPIC -o pyxis.so "$here/pyxis.c"
    echo "required $work/pyxis.so $here/enroot.sh" >/etc/slurm/plugstack.conf
    pyxis=--export=ALL,IMAGE=$work/unpacked
    hiding=$pyxis,HIDDEN=/etc/slurm
fi
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurm.conf <<EOF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
TaskProlog=/.gpufl-task-prolog
NodeName=localhost NodeAddr=127.0.0.1
PartitionName=all Nodes=localhost Default=YES
EOF
cp -r apptainer/etc/apptainer /run
mount --bind /run/apptainer apptainer/etc/apptainer
APPTAINER_CONFDIR=$work/apptainer/etc/apptainer "$here/../../deploy/slurm/install.sh"
slurmctld-wlm -D >slurmctld.log 2>&1 &
slurmd-wlm -D >slurmd.log 2>&1 &

# The image has a shell, the C library, and in /job a program that runs 7 kernels on the simulated driver.
tools=$here/../../target/tools
mkdir -p image/bin image/lib64 image/etc image/dev image/proc image/sys image/tmp image/var/tmp
"$here/../sim/build.sh" "$tools" image/job
cc -O2 -isystem "$tools/cuda13/include" "$here/../workloads/launches.c" -Limage/job -lcuda -o image/job/launches
cat >image/job/run <<'EOF'
#!/bin/sh
LD_LIBRARY_PATH=${0%/*} GPUFL_CUPTI_PATH=${0%/*} "${0%/*}/launches" burst 7 >/dev/null &&
    echo "${CUDA_INJECTION64_PATH-none} ${NVTX_INJECTION64_PATH-none} ${LD_PRELOAD-none}"
EOF
chmod +x image/job/run
cp /bin/busybox image/bin/sh
cp /lib64/ld-linux-x86-64.so.2 image/lib64
(cd /lib/x86_64-linux-gnu && cp libc.so.6 libdl.so.2 libm.so.6 libpthread.so.0 "$work/image/job")
cp /etc/passwd /etc/group image/etc
touch image/etc/fstab image/etc/environment
echo 'exec "$@"' >image/etc/rc
apptainer/bin/mksquashfs image image.sqsh -quiet -no-progress
cp -r image unpacked

# compare CASE FOUND EXPECTED
compare() {
    if [ "$2" = "$3" ]; then
        echo "ok: $1"
    else
        echo "FAILED: $1: expected '$3', and found '$2'"
        failed=1
    fi
}

# expect CASE TRACED OUTPUT SRUN_ARGUMENT...: the task must succeed, and print OUTPUT and nothing else.
expect() {
    name=$1 expected=$3
    [ "$2" = untraced ] || echo "$name" >>traced
    shift 3
    found=$(timeout 120 srun --quiet --chdir / --job-name "$name" "$@" 2>&1 || echo "status $?")
    # These are Apptainer's own words about a host that has no NVIDIA driver, and about --writable.
    compare "$name" "$(echo "$found" | grep -Ev 'Could not find any nv|with --writable|Skipping mount')" "$expected"
}

shim=/var/lib/gpufl-shim/libgpufl_cupti_shim.so
given="$shim $shim none" untouched="none none none" run=$work/image/job/run
apptainer="--uid nobody env PATH=$work/apptainer/bin:/usr/bin:/usr/sbin HOME=/tmp apptainer --quiet exec"
# shellcheck disable=SC2086
{
    expect "no shim yet" untraced "$untouched" --uid nobody "$run"
    expect "no shim yet, in pyxis" untraced "$untouched" "$pyxis" /job/run
    expect "no shim yet, in Apptainer" untraced "$untouched" $apptainer --nv "$work/image" /job/run

    gpufl agent --store store --max-overhead off 2>agent.log &
    agent=$!
    timeout 120 sh -c 'until grep -q "profiling into" agent.log; do sleep 0.1; done'
    expect plain traced "$given" --uid nobody "$run"
    expect "no exports" traced "$given" --export=NONE "$run"
    expect "its own preload" traced "$shim $shim libm.so.6" --export=ALL,LD_PRELOAD=libm.so.6 "$run"
    expect "another tool" untraced "/tool.so none none" --export=ALL,CUDA_INJECTION64_PATH=/tool.so "$run"
    expect "opted out" untraced "$untouched" --export=ALL,GPUFL_OPT_OUT=1 "$run"
    expect pyxis traced "$given" "$pyxis" /job/run
    expect "pyxis, with its own /etc/slurm" traced "$given" $hiding /job/run
    expect Apptainer traced "$given" $apptainer --nv "$work/image" /job/run
    # A clean environment lacks the job's name.
    expect contained traced "$given" $apptainer --nv --containall --env OTEL_SERVICE_NAME=contained "$work/image" /job/run
    expect "Apptainer, no GPU" untraced "$given" $apptainer "$work/image" /job/run
    expect "Apptainer, writable" untraced "$given" $apptainer --nv --writable --no-mount home,tmp "$work/image" /job/run
}
if [ -e /usr/bin/enroot ]; then
    expect "pyxis, as a user" traced "$given" --uid nobody --container-readonly "$pyxis" /job/run
    enroot create --name image image.sqsh >enroot.log 2>&1
    expect enroot traced "$given" enroot start --env OTEL_SERVICE_NAME=enroot image /job/run
fi

kill $agent
wait $agent
gpufl report store --format json | jq -c '.processes[]' >processes.log
found=$(jq -r 'select(.gpu_time_ns == 700) | .labels.service_name' processes.log | sort)
compare "the agent has all the GPU time of $(wc -l <traced) jobs" "$found" "$(sort traced)"
[ -z "${failed-}" ] || ! tail ./*.log
