"""Times seqpacker for the `data` suite, in a Python that it has a wheel for.

Reads a line of lengths, then one strategy a line, and answers each with the bins and the seconds.
"""

import sys
import time

import numpy as np
import seqpacker

if __name__ == "__main__":
    capacity, *given = map(int, sys.stdin.readline().split())
    lengths = np.array(given, np.int64)
    del given
    for strategy in sys.stdin:
        start = time.perf_counter()
        bins = len(seqpacker.Packer(capacity, strategy.strip()).pack(lengths).bins)
        print(bins, time.perf_counter() - start, flush=True)
