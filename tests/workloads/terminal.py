"""Runs a command on a terminal, types a line and Ctrl-C once it is ready, and prints the screen."""

import contextlib
import os
import pty
import sys

pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])

screen = b""
for prompt, keys in [(b"name?", b"Ada\n"), (b"hello Ada", b"\x03")]:
    while prompt not in screen:
        screen += os.read(terminal, 4096)
    os.write(terminal, keys)
# Reading fails once the last process has closed the terminal.
with contextlib.suppress(OSError):
    while more := os.read(terminal, 4096):
        screen += more
print(screen.decode())
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
