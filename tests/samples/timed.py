"""Times one small test on two workers: `pytest -q --noconftest tests/samples/timed.py`."""

import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise

import pytest
import torch

import shoal
from shoal.testing import MultiProcessRunner, strategies
from shoal.testing.clusters import environment_of, local_cluster, tasks_of

CLUSTER = {"chief": 1, "worker": 1}


def body(strategy):
    totals = strategy.run(lambda: shoal.get_replica_context().all_reduce("sum", torch.ones(4)))
    assert strategy.reduce("sum", totals).tolist() == [4] * 4


def body_with_a_new_strategy():
    with shoal.MultiWorkerMirroredStrategy(devices=["cpu"]) as strategy:
        body(strategy)


class Clock:
    """From the end of one test to the end of the next, so with all of pytest's work, and without the first test."""

    def __init__(self):
        self.ends = {}

    def pytest_runtest_logfinish(self, nodeid):
        self.ends.setdefault(nodeid.partition("[")[0], []).append(time.perf_counter())

    def pytest_terminal_summary(self, terminalreporter):
        for name, ends in self.ends.items():
            times = [1000 * (end - start) for start, end in pairwise(ends)]
            terminalreporter.line(f"{name}: median {statistics.median(times):.1f} ms, of {len(times)}")


@pytest.fixture(scope="session", autouse=True)
def clock(pytestconfig):
    pytestconfig.pluginmanager.register(Clock())


@pytest.mark.parametrize("turn", range(6))
def test_in_forked_tasks(turn):
    assert len(MultiProcessRunner(body_with_a_new_strategy, CLUSTER).run()) == 2


@pytest.mark.parametrize("turn", range(4))
def test_in_new_interpreters(turn):
    environments = [os.environ | environment_of(task) for task in tasks_of(local_cluster(CLUSTER))]
    tasks = [subprocess.Popen([sys.executable, __file__], env=environment) for environment in environments]
    assert [task.wait() for task in tasks] == [0, 0]


@pytest.mark.parametrize("turn", range(101))
@strategies("multi_worker_mirrored_2x1_cpu")
def test_in_a_warm_pool(strategy, turn):
    body(strategy)


if __name__ == "__main__":
    body_with_a_new_strategy()
