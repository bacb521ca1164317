/* A library that annotates as PyTorch does: plain strings in the default domain. */
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

/* The text is gone as soon as the call returns. */
void range_push(const char *name) {
    char text[256];
    snprintf(text, sizeof text, "%s", name);
    nvtxRangePushA(text);
    *(volatile char *)text = '?';
}

void range_pop(void) { nvtxRangePop(); }
