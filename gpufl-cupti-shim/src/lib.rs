//! The library that CUDA injects: CUPTI and NVTX in, USDT probes out.
