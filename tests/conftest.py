"""The strategies that several files of tests use."""

import pytest
import setups
import torch
from hypothesis import settings

from shoal.testing.plugin import RESOURCES

pytest_plugins = ["shoal.testing.plugin"]  # For when Shoal is on the import path, and is not installed.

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


BY_SHORT_NAME = {name.lower(): value for name, value in vars(setups).items() if type(value) is setups.Combination}
BY_SHORT_NAME["mirrored_2_sum"] = setups.SUMMING_2
BUILDERS = {name: combination.build for name, combination in BY_SHORT_NAME.items()}


@pytest.fixture(scope="session")
def strategies(pytestconfig):
    """Gives the strategy of a name in BUILDERS."""
    return lambda name: pytestconfig.stash[RESOURCES].stock.get(BY_SHORT_NAME[name])
