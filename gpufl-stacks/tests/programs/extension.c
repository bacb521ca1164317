// A library that Python calls through ctypes.
#include "snapshot.h"

NOINLINE void call_back(void (*callback)(void)) {
    callback();
    KEEP_FRAME();
}
