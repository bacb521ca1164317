//! The gpufl command: a continuous GPU profiler for Linux.
