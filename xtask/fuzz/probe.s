# A library with one probe, from which the fuzzer of notes starts.
    .text
site:   nop
    .data
semaphore: .2byte 0
    .section .stapsdt.base, "a"
base:   .byte 0
    .section .note.stapsdt, "", @note
    .balign 4
    .4byte 8, 2f - 1f, 3
    .asciz "stapsdt"
1:  .8byte site, base, semaphore
    .asciz "gpufl", "batch", "8@%rdi 8@%rsi"
2:  .balign 4
    .section .note.GNU-stack, "", @progbits
