/* The source of lines.cubin, whose line table the tests read. With CUDA 13.0:
 *
 *     nvcc -O2 -lineinfo -arch=sm_90 -ptx lines.cu -o - | sed "s|$PWD|/src|" > lines.ptx
 *     ptxas -lineinfo -arch=sm_90 lines.ptx -o lines.cubin
 */
__device__ unsigned follow(const unsigned *links, unsigned at) {
    return links[at]; // line: load
}

__global__ void chase(const unsigned *links, unsigned *out, unsigned hops) { // line: chase
    unsigned at = threadIdx.x;
#pragma unroll 1
    while (hops--) at = follow(links, at); // line: loop
    *out = at;
}

extern "C" __global__ void fill(float *out) { // line: fill
    out[threadIdx.x] = 1;
}
