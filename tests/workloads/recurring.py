"""Launches again and again from stacks that are easy to confuse: a round for each input line."""

import gc
import itertools
import sys
import threading

import driver

numbers = itertools.count()


def twice():
    driver.launch("same")
    driver.launch("same")


def twin():
    driver.launch("same")
    driver.launch("same")


def descend(depth):
    if depth:
        return descend(depth - 1)
    return driver.launch("deep")


def generate():
    for _ in range(2):
        yield driver.launch("generated")


def short_lived():
    """Each function is likely to take the address of the last."""
    name, scope = f"made_{next(numbers) % 5}", {"driver": driver}
    exec(compile(f"def {name}():\n    driver.launch('made')", "made.py", "exec"), scope)
    for _ in range(6):
        scope[name]()
    scope.clear()
    gc.collect(0)


def one_round():
    for _ in range(5):
        twice()
        twin()
        for depth in (0, 1, 7):
            descend(depth)
        list(generate())
        # The same frames, under one more call of the evaluation loop.
        list(map(descend, [1]))
        short_lived()
    thread = threading.Thread(target=lambda: [twice() for _ in range(5)])
    thread.start()
    thread.join()


print("ready", flush=True)
for _ in sys.stdin:
    one_round()
    print("ok", flush=True)
driver.finish()
