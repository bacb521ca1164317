"""A job of several ranks on one GPU, with real NCCL: ranks.py NAME RANKS SECONDS

Each line of input goes to every rank, and names one of REQUESTS with its arguments. The answer has
each rank's facts. Rank 1 is at fault. After SECONDS, every process prints its stacks and ends.
"""

import ctypes
import faulthandler
import json
import os
import signal
import subprocess
import sys
import time

from facts import tell

NAME, SIZE, SECONDS = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
PR_SET_PDEATHSIG = 1


def environment(rank):
    return {
        **os.environ,
        "RANK": str(rank),
        "OMP_NUM_THREADS": "1",
        # NCCL refuses two ranks on one GPU of one host. As separate hosts, they talk by sockets.
        "NCCL_HOSTID": f"{NAME}-host{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": f"{NAME}-nccl{rank}.txt",
    }


def launch():
    command, pipe = [sys.executable, *sys.argv, "rank"], subprocess.PIPE
    ranks = [
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment(rank))
        for rank in range(SIZE)
    ]

    def answer(rank):
        for line in rank.stdout:
            if line.startswith('{"'):
                return json.loads(line)
        sys.exit(f"rank {ranks.index(rank)} ended with status {rank.wait()}")

    tell(ranks=[answer(rank) for rank in ranks])
    for line in sys.stdin:
        for rank in ranks:
            print(line, end="", file=rank.stdin, flush=True)
        if line != "hang\n":
            tell(ranks=[answer(rank) for rank in ranks])
    for rank in ranks:
        rank.stdin.close()
    sys.exit(max(abs(rank.wait()) for rank in ranks))


faulthandler.enable()
faulthandler.dump_traceback_later(SECONDS, exit=True)
if len(sys.argv) == 4:
    launch()
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

RANK = int(os.environ["RANK"])
TOTAL = SIZE * (SIZE + 1) // 2


def own(count, scale=1):
    return torch.full((count,), float((RANK + 1) * scale), device="cuda")


def is_right(tensor, scale=1):
    return bool((tensor == TOTAL * scale).all())


def plain():
    dist.all_reduce(tensor := own(1 << 18))
    return tensor


def gathered():
    dist.all_gather_into_tensor(own(SIZE * 1000), own(1000))


def grouped():
    with dist._coalescing_manager():
        for count in (100, 200, 300):
            dist.all_reduce(own(count))


def exchanged():
    send = dist.P2POp(dist.isend, own(500), (RANK + 1) % SIZE)
    receive = dist.P2POp(dist.irecv, own(500), (RANK - 1) % SIZE)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def in_pair():
    pair = dist.new_group([0, 1])
    if RANK < 2:
        dist.all_reduce(own(2000), group=pair)


def forms():
    tensor = plain()
    for form in (gathered, grouped, exchanged, in_pair):
        form()
    return {"right": is_right(tensor)}


def replayed():
    graph, tensor = torch.cuda.CUDAGraph(), own(3000)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(tensor)
    for _ in range(3):
        graph.replay()
    right = is_right(tensor, SIZE**2)
    graph.reset()
    return {"right": right}


def preprocess(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def steps(count, delay, launches):
    small = own(8)
    for _ in range(int(count)):
        if RANK == 1:
            preprocess(delay)
        for _ in range(int(launches)):
            small.neg_()
        loss = model(batch).square().mean()
        loss.backward()
        loss.item()
    return {"right": is_right(plain())}


def read_batch():
    sys.stdin.readline()


def hang():
    """It ends with the next line of input."""
    if RANK == 1:
        read_batch()
    right = is_right(plain())
    if RANK != 1:
        sys.stdin.readline()
    return {"right": right}


def held_up(seconds):
    """Every rank calls the collective at once, but rank 1's GPU first counts cycles of 2 GHz."""
    is_right(plain())
    if RANK == 1:
        torch.cuda._sleep(int(seconds * 2e9))
    return {"right": is_right(plain())}


def sums(seconds):
    """Collectives of many sizes, several at a time, until rank 0 says that the time is up."""
    rounds, wrong, longest, end = 0, 0, 0, time.monotonic() + seconds
    while True:
        start, scale = time.monotonic(), 1 + rounds % 7
        tensors = [own(1 << (4 + 5 * part + rounds % 3), scale) for part in range(3)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        batch @ batch
        for work in works:
            work.wait()
        dist.broadcast(is_over := own(1, time.monotonic() > end), 0)
        wrong += sum(not is_right(tensor, scale) for tensor in tensors)
        rounds, longest = rounds + 1, max(longest, time.monotonic() - start)
        if is_over.item():
            return {"right": wrong == 0, "rounds": rounds, "longest": round(longest, 2)}


REQUESTS = {it.__name__: it for it in (forms, replayed, steps, hang, held_up, sums)}
rendezvous = f"file://{os.getcwd()}/{NAME}.rendezvous"
device = torch.device("cuda:0")
dist.init_process_group("nccl", rendezvous, rank=RANK, world_size=SIZE, device_id=device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())
batch = torch.randn(256, 256, device="cuda")
tell(pid=os.getpid(), nccl=torch.cuda.nccl.version())
while line := sys.stdin.readline():
    request, *arguments = line.split()
    tell(**REQUESTS[request](*map(float, arguments)))
dist.destroy_process_group()
