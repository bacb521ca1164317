"""Runs a command under a seccomp filter that kills for `process_vm_readv`: filtered.py COMMAND"""

import ctypes
import os
import platform
import struct
import sys

READV = {"x86_64": 310, "aarch64": 270}[platform.machine()]
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
KILL, ALLOW = 0x8000_0000, 0x7FFF_0000
SET_SECCOMP, SET_NO_NEW_PRIVS, FILTER = 22, 38, 2

steps = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, READV), (RETURN, 0, 0, KILL), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
assert prctl(SET_NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero) == 0
program = struct.pack("HP", len(steps), ctypes.addressof(code))
assert prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
os.execvp(sys.argv[1], sys.argv[1:])
