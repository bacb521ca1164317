/* Lets PyTorch's CPU build stand in for its CUDA build: each float32 matrix product launches one
 * kernel, which takes a nanosecond for each multiplication. Preload it. The products are all zero. */
#include "gpu.h"

FRAME void sgemm_(const char *transpose_a, const char *transpose_b, const int *m, const int *n,
                  const int *k, const float *alpha, const float *a, const int *a_stride,
                  const float *b, const int *b_stride, const float *beta, float *c,
                  const int *c_stride) {
    static __thread CUfunction function;
    if (!function) {
        use_device(0);
        function = kernel("sgemm");
    }
    LAUNCH(function, (uint64_t)*m * *n * *k);
    for (int column = 0; column < *n; column++)
        memset(c + (size_t)column * *c_stride, 0, *m * sizeof *c);
}
