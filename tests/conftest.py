"""Strategies for tests. Each starts on first use and is reused, since starting a helper takes seconds."""

import os

import pytest
import torch
from hypothesis import settings

import shoal

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def cpus(count):
    return [f"cpu:{index}" for index in range(count)]


def without_shared_memory(*args, **kwargs):
    """As on a platform that lacks memfd_create."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "memfd_create", raising=False)
        return shoal.MirroredStrategy(*args, **kwargs)


BUILDERS = {
    "default": shoal.get_strategy,
    "one_device": lambda: shoal.OneDeviceStrategy("cpu"),
    "mirrored_1": lambda: shoal.MirroredStrategy(cpus(1)),
    "mirrored_2": lambda: shoal.MirroredStrategy(cpus(2)),
    "mirrored_3": lambda: shoal.MirroredStrategy(cpus(3)),
    "mirrored_2_sum": lambda: shoal.MirroredStrategy(cpus(2), loss_reduction="sum"),
    "gloo_3": lambda: without_shared_memory(cpus(3)),
    "central_2": lambda: shoal.CentralStorageStrategy(cpus(2)),
    "central_3": lambda: shoal.CentralStorageStrategy(cpus(3)),
    "hierarchical_5": lambda: shoal.MirroredStrategy(cpus(5), shoal.HierarchicalCopyAllReduce(num_packs=2)),
    "gloo_to_one_2": lambda: without_shared_memory(cpus(2), shoal.ReductionToOneDevice(num_packs=0)),
}

# Every strategy joins this list, and so passes the contract suite.
CONTRACT = ["default", "one_device", "mirrored_2", "mirrored_3", "gloo_3", "central_2", "central_3"]


@pytest.fixture(scope="session")
def strategies():
    """Gives the strategy of a name in BUILDERS."""
    started = {}

    def get(name):
        if name not in started:
            started[name] = BUILDERS[name]()
        return started[name]

    yield get
    for strategy in started.values():
        strategy.close()


@pytest.fixture(params=CONTRACT)
def strategy(request, strategies):
    return strategies(request.param)


@pytest.fixture
def two(strategies):
    return strategies("mirrored_2")


@pytest.fixture
def three(strategies):
    return strategies("mirrored_3")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
