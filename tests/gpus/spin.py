"""spin.py LIBRARY STEPS: thousands of launches a second, and a wait that counts its own polls."""

import ctypes
import sys

runtime = ctypes.CDLL(sys.argv[1])
looks = 0

for _ in range(int(sys.argv[2])):
    for _ in range(300):
        runtime.cudaLaunchKernel(330)
    for _ in range(10**9):
        looks += 1
        if not runtime.cudaStreamQuery():
            break
