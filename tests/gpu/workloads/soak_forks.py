"""Forks a job for each line of input, which gives its seconds: soak_forks.py [PROGRAM]

The job is PROGRAM, or else soak_torch.py. PyTorch is imported once, and CUDA starts in the fork.
Each job tells its pid and its result, and then this process tells how it ended.
"""

import os
import sys

from facts import tell

if len(sys.argv) == 1:
    import soak_torch

tell(ready=True)
for line in sys.stdin:
    if pid := os.fork():
        tell(status=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        continue
    tell(pid=os.getpid())
    if len(sys.argv) > 1:
        os.execv(sys.argv[1], [sys.argv[1], line.strip()])
    soak_torch.main(float(line))
    # The job leaves as any program does, through its exit handlers.
    break
