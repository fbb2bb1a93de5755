"""A program with known call chains, for any CPython from 3.9 on. Usage: target.py CASE"""

import os
import sys
import threading
import time
import zlib


def spin(seconds=0.2):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(number * number for number in range(3000))


class Solver:
    def step(self):
        spin()


def größe():
    spin()


def 求解():  # noqa: N802
    spin()


def key(number):
    spin()


def generate():
    yield spin()


def recurse(depth, seconds=0.2):
    return list(map(recurse, [depth - 1], [seconds])) if depth else spin(seconds)


def in_thread():
    spin(0.5)


def in_child():
    spin(0.3)


def compress(size=1 << 20, seconds=0.2):
    data = os.urandom(size)
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        zlib.compress(data)


def chains():
    Solver().step()
    größe()
    求解()
    sorted([1], key=key)
    next(generate())
    recurse(150)
    compress()


def returns():
    for _ in range(150):
        recurse(150, 0.003)
        compress(1 << 12, 0.002)


def threads():
    thread = threading.Thread(target=in_thread)
    thread.start()
    thread.join()
    if os.fork() == 0:
        in_child()
        os._exit(0)
    os.wait()


def churn():
    """Code objects that die at once leave their addresses to the next."""
    for number in range(150):
        names = {"spin": spin}
        exec(f"def made_{number}(): spin(0.002)", names)
        names.pop(f"made_{number}")()


def multiply():
    import numpy

    matrix = numpy.ones((300, 300))
    until = time.thread_time() + 0.3
    while time.thread_time() < until:
        matrix @ matrix


globals()[sys.argv[1]]()
