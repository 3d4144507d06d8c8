"""Run by `mpiexec`: prints the seconds that MPI takes for an in-place sum of the given size."""

import json
import sys
import time

import numpy as np
from mpi4py import MPI


def seconds_per_sum(size: int, calls: int) -> float:
    """The mean time, after a few calls to warm up."""
    values = np.zeros(size // 4, dtype=np.float32)
    for _ in range(5):
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
    began = time.perf_counter()
    for _ in range(calls):
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
    return (time.perf_counter() - began) / calls


if __name__ == "__main__":
    seconds = seconds_per_sum(*json.loads(sys.argv[1]))
    if MPI.COMM_WORLD.rank == 0:
        print(seconds)
