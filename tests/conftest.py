"""The strategies that several files of tests use."""

import signal

import pytest
import setups
import torch
from hypothesis import settings

pytest_plugins = ["shoal.testing.plugin"]  # For when Shoal is on the import path, and is not installed.

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell makes its background jobs ignore Ctrl-C.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=setups.LOCAL)
def strategy(request):
    """Unless `@strategies` says otherwise."""
    return request.param


@pytest.fixture(params=[setups.MIRRORED_2], ids=["two"])
def two(request):
    return request.param


@pytest.fixture(params=[setups.MIRRORED_3], ids=["three"])
def three(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
