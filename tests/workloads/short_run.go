// Runs 1,000 kernels and waits for them. Go then ends the process with no exit handlers.
package main

/*
#include <assert.h>
#include <dlfcn.h>

static void *cuda, *kernel;
#define CALL(name, ...) assert(((int (*)())dlsym(cuda, #name))(__VA_ARGS__) == 0)

static void start(void) {
	void *context, *module;
	cuda = dlopen("libcuda.so.1", RTLD_NOW);
	CALL(cuInit, 0);
	CALL(cuDevicePrimaryCtxRetain, &context, 0);
	CALL(cuCtxSetCurrent, context);
	CALL(cuModuleLoadData, &module, "");
	CALL(cuModuleGetFunction, &kernel, module, "from_go");
}

static void launch(void) { CALL(cuLaunchKernel, kernel, 1, 1, 1, 32, 1, 1, 0, 0L, 0L, 0L); }
static void finish(void) { CALL(cuCtxSynchronize); }

#cgo CFLAGS: -std=gnu17
#cgo LDFLAGS: -ldl
*/
import "C"

import "runtime"

func main() {
	// A context is current on one thread.
	runtime.LockOSThread()
	C.start()
	for range 1000 {
		C.launch()
	}
	C.finish()
}
