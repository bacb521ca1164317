/* Tries to load the injection library as CUDA's driver would, with whatever C library it is built for. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    if (!path) return puts("no shim") < 0;
    printf("%s is %s\n", path, dlopen(path, RTLD_NOW) ? "loaded" : "not loaded");
    return 0;
}
