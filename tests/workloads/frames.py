"""Launches from every kind of Python frame. The argument is a library that calls back."""

import asyncio
import ctypes
import gc
import sys
import threading
import time

import driver
from driver import launch


class Block:
    def forward(self):
        def attend():
            launch("nested")

        attend()
        launch("method")
        launch("holding_gil", driver.cuda_holding_gil)

    def __call__(self):
        self.forward()

    @property
    def weight(self):
        launch("property")


def batches():
    for _ in range(2):
        launch("generator")
        yield
    launch("generator_resumed")


def delegate():
    yield from batches()


async def request():
    launch("coroutine")
    await asyncio.sleep(0)
    launch("coroutine_resumed")


async def server():
    await asyncio.gather(request(), request())
    await request()


def recurse(depth):
    return recurse(depth - 1) if depth else launch("recursion")


def größe_层_𠮷():
    launch("non_ascii")


def hot_loop():
    """Runs long enough to be specialized, and pauses so that a profiler can learn its stacks."""
    for step in range(300):
        launch("hot")
        if step % 3 == 0:
            launch("hot")
        if step % 100 == 0:
            time.sleep(0.05)


def short_lived_code():
    """Each function is freed before the next is made, so that they share an address."""
    for number in range(40):
        scope = {"launch": launch}
        source = "\n" * (number % 7) + f"def made_{number:02}():\n    launch('freed')\n"
        exec(compile(source, f"<made {number:02}>", "exec"), scope)
        scope[f"made_{number:02}"]()
        scope.clear()
        gc.collect(0)


def long_function():
    """Has a line table of several kilobytes, and launches from its far end."""
    body = "".join(f"    value = value + {number}\n\n" for number in range(400))
    scope = {"launch": launch}
    exec(compile(f"def long(value):\n{body}    launch('far_line')\n", "länge.py", "exec"), scope)
    scope["long"](0)


def called_back():
    launch("called_back")


def through_native():
    ctypes.CDLL(sys.argv[1]).plugin_call_back(ctypes.CFUNCTYPE(None)(called_back))


def in_thread(number):
    for _ in range(20):
        launch(f"thread_{number}")


def beside_an_idle_state():
    """The thread has a newer state that runs nothing, as after a call into a subinterpreter."""
    api = ctypes.pythonapi
    api.PyInterpreterState_Main.restype = api.PyThreadState_New.restype = ctypes.c_void_p
    state = ctypes.c_void_p(api.PyThreadState_New(ctypes.c_void_p(api.PyInterpreterState_Main())))
    launch("idle_state")
    api.PyThreadState_Clear(state)
    api.PyThreadState_Delete(state)


def main():
    block = Block()
    block()
    _ = block.weight
    list(delegate())
    asyncio.run(server())
    recurse(60)
    größe_层_𠮷()
    [launch("comprehension") for _ in range(2)]
    sorted([1], key=lambda _: launch("lambda"))
    hot_loop()
    short_lived_code()
    long_function()
    through_native()
    threads = [threading.Thread(target=in_thread, args=(number,)) for number in range(3)]
    threads.append(threading.Thread(target=beside_an_idle_state))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


launch("first")
main()
launch("last")
driver.finish()
