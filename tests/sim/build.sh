#!/bin/sh
# Builds the simulated driver: build.sh TOOLS OUT
#
# TOOLS holds NVIDIA's headers, in the include folders of cuda12, cuda13 and newest. OUT gets libcuda,
# NVML and CUPTI 13, and OUT/cupti12 gets CUPTI 12.
set -eu
tools=$1
out=$2
sim=$(dirname "$0")
mkdir -p "$out/cupti12"

# library HEADERS FILE SOURCE...
# Like NVIDIA's own, each is optimized, has no frame pointers, and is stripped down to .eh_frame.
library() {
    headers=$1 file=$2
    shift 2
    "${CC:-cc}" -std=gnu11 -O2 -fomit-frame-pointer -fcf-protection=none -Wall -Werror -s \
        -shared -fPIC -pthread -isystem "$tools/$headers/include" -idirafter "$sim/include" \
        -Wl,-soname,"$(basename "$file")" -Wl,-Bsymbolic -Wl,-z,nodelete \
        -Wl,--version-script="$sim/exports.map" -o "$out/$file" "$@" -ldl
}

library cuda13 libcuda.so.1 "$sim"/cuda/*.c
library cuda13 libcupti.so.13 "$sim"/cupti/*.c
library cuda12 cupti12/libcupti.so.12 "$sim"/cupti/*.c
library newest libnvidia-ml.so.1 "$sim/nvml.c"
ln -sf libnvidia-ml.so.1 "$out/libnvidia-ml.so"
ln -sf libcuda.so.1 "$out/libcuda.so"
