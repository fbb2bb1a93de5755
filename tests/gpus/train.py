"""train.py LIBRARY STEPS: the same loop from Python."""

import ctypes
import sys

runtime = ctypes.CDLL(sys.argv[1])


def forward():
    for _ in range(40):
        runtime.cudaLaunchKernel(2500)


def item():
    runtime.cudaDeviceSynchronize()


def prepare():
    return sum(number * number for number in range(200_000))


def train_memory_bound(steps):
    for _ in range(steps):
        forward()
        prepare()
        item()


train_memory_bound(int(sys.argv[2]))
