/* A library that launches from a local function, whose name -DSITE gives. */
#include "gpu.h"

FRAME static void SITE(CUfunction function) { LAUNCH(function, 1000); }

FRAME void plugin_run(CUfunction function) { SITE(function); }

FRAME void plugin_call_back(void (*callback)(void)) { callback(); }

#ifdef HUGE
/* As large as libtorch_cpu.so: 450 MB, with many symbols and megabytes of unwind tables. */
__asm__(".pushsection .text.filler, \"ax\"\n"
        ".macro filler\n"
        ".type filler_with_a_name_about_as_long_as_a_mangled_one_\\@, @function\n"
        "filler_with_a_name_about_as_long_as_a_mangled_one_\\@:\n"
        "1: .cfi_startproc\n"
        "nop\n .cfi_adjust_cfa_offset 8\n"
        "nop\n .cfi_adjust_cfa_offset -8\n"
        "ret\n"
        ".cfi_endproc\n"
        ".size filler_with_a_name_about_as_long_as_a_mangled_one_\\@, . - 1b\n"
        ".endm\n"
        ".rept 200000\n filler\n .endr\n"
        ".skip 435000000\n"
        ".popsection");
#endif
