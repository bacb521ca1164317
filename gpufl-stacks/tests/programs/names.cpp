// C++ names, inlined and not.
#include "snapshot.h"

namespace model {
template <typename T> struct Layer {
    __attribute__((always_inline)) void launch(T) {
        snapshot();
        KEEP_FRAME();
    }
    NOINLINE int forward(T input) {
        launch(input);
        return 1;
    }
};
} // namespace model

int main() {
    model::Layer<float>().forward(1);
    KEEP_FRAME();
}
