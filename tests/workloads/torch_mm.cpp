// A libtorch_cpu.so whose `mm` can be given tensors of another layout, and can copy or cast first.
#include "gpu.h"

namespace at {
struct TensorImpl {
    uint64_t before[8];
    int64_t rank, sizes[5], strides[5], offset, elements;
    uint16_t dtype;
    int8_t device[2];
    bool has_device;
};
struct Tensor {
    TensorImpl *impl;
    ~Tensor() {}
};
namespace _ops {
struct mm {
    static Tensor call(const Tensor &left, const Tensor &right);
};
struct copy_ {
    static void call();
};
} // namespace _ops
} // namespace at

using namespace at;
enum : uint16_t { FLOAT32 = 6, BFLOAT16 = 15 };
static bool autocast;

static TensorImpl matrix(int64_t rows, int64_t columns, uint16_t dtype = FLOAT32) {
    return {{1, 1, 1}, 2, {rows, columns}, {columns, 1}, 0, rows * columns, dtype, {1, 0}, true};
}

FRAME void _ops::copy_::call() { LAUNCH(kernel("copy"), 5); }

FRAME Tensor _ops::mm::call(const Tensor &left, const Tensor &right) {
    copy_::call();
    if (autocast && left.impl->dtype == FLOAT32) {
        TensorImpl a = *left.impl, b = *right.impl;
        a.dtype = b.dtype = BFLOAT16;
        return call({&a}, {&b});
    }
    LAUNCH(kernel("gemm"), 1000);
    return {};
}

extern "C" void multiply() {
    use_device(0);
    TensorImpl left = matrix(2, 3), right = matrix(3, 5);
    _ops::mm::call({&left}, {&right});

    // Here a field has moved, so the sizes no longer give the number of elements.
    TensorImpl moved = matrix(4, 3);
    moved.offset = moved.elements;
    moved.elements = FLOAT32;
    _ops::mm::call({&moved}, {&right});

    TensorImpl sparse = matrix(6, 3);
    sparse.before[2] = 0;
    _ops::mm::call({&sparse}, {&right});
    _ops::mm::call({&left}, {nullptr});

    autocast = true;
    _ops::mm::call({&left}, {&right});
    CHECK(cuCtxSynchronize());
}
