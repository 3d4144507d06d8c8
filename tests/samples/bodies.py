"""A user's tests, some of which fail on purpose. `test_testing_plugin.py` runs them and reads the reports."""

import fcntl
import logging
import os
import threading
import warnings
from pathlib import Path

import pytest
import torch

import shoal
from shoal.testing import Combination, strategies

CLUSTER = "multi_worker_mirrored_2x1_cpu"
two_tasks = strategies(CLUSTER)


def is_chief():
    return shoal.TFConfigClusterResolver().task_type == "chief"


def meet(strategy):
    return strategy.reduce("sum", strategy.run(lambda: torch.ones(())))


@pytest.fixture(scope="session")
def resource():
    yield object()
    Path(f"released by {os.getpid()}").touch()


@pytest.fixture
def model(strategy):
    with strategy.scope():
        return torch.nn.Linear(2, 2)


@two_tasks
@pytest.mark.parametrize("shift", [lambda x: x + 1, lambda x: x + 2], ids=["one", "two"])
def test_passes(strategy, shift, model, tmp_path, monkeypatch, capsys):
    assert (os.environ.get("LEAKED"), torch.get_default_dtype()) == (None, torch.float32)
    assert torch.is_grad_enabled()
    assert Path("bodies.py").exists()
    monkeypatch.setattr(torch, "leaked", getattr(torch, "leaked", 0) + 1, raising=False)
    print("captured")
    assert (capsys.readouterr().out, torch.leaked, shift(0) > 0) == ("captured\n", 1, True)
    with capsys.disabled():
        print(f"pid={os.getpid()} folder={tmp_path} draw={torch.rand(())}")
    warnings.warn("mind this", FutureWarning, stacklevel=1)
    os.environ["LEAKED"] = "yes"
    os.chdir(tmp_path)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)


@two_tasks
def test_skips(strategy):
    pytest.skip("not today")


@two_tasks
def test_fails_on_one_worker(strategy):
    print(f"pid={os.getpid()} chief={is_chief()}")
    logging.getLogger("mine").error("logged")
    assert is_chief() + 40 == 41
    meet(strategy)


@two_tasks
def test_skips_on_one_worker(strategy):
    if not is_chief():
        pytest.skip("not on a worker")
    meet(strategy)


@two_tasks
def test_skips_on_one_worker_and_fails_on_another(strategy):
    if not is_chief():
        pytest.skip("not on a worker")
    raise KeyError("on the chief")


@strategies(CLUSTER, timeout=2)
def test_hangs(strategy):
    def waits_for_ever():
        threading.Event().wait()

    meet(strategy) if is_chief() else waits_for_ever()


@two_tasks
def test_crashes(strategy):
    if not is_chief():
        os.abort()
    meet(strategy)


@two_tasks
@pytest.mark.xfail(raises=ZeroDivisionError, reason="known", strict=True)
def test_is_expected_to_fail(strategy):
    strategy.run(lambda: 1 / 0)


@strategies(CLUSTER, "one_device_strategy")
class TestClosing:
    def test_closes_its_strategy(self, strategy):
        strategy.close()

    def test_gets_another(self, strategy, resource):
        meet(strategy)


@strategies("parameter_server_strategy_1worker_2ps_cpu")
class TestParameterServers:
    def test_runs_on_the_chief(self, strategy, model):
        role = strategy.run(lambda: (model(torch.ones(2)), shoal.TFConfigClusterResolver().task_type)[1])
        assert (is_chief(), role) == (True, "worker")

    def test_leaves_a_function_that_fails(self, strategy):
        shoal.ClusterCoordinator(strategy).schedule(lambda: {}["scheduled"])


@strategies(Combination(name, shoal.get_strategy, cluster={"worker": 1}, holds="a lock") for name in ("this", "that"))
def test_takes_what_only_one_can_hold(strategy):
    fcntl.flock(os.open(f"lock {os.getppid()}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)


@strategies(Combination("unbuildable", lambda: 1 / 0, cluster={"worker": 1}))
def test_cannot_start(strategy):
    raise AssertionError("It has started.")


@strategies(Combination("large", print, required_gpus=1000), Combination("odd", print, lacks=lambda: "a unicorn"))
def test_needs_hardware(strategy):
    raise AssertionError("It has started.")


def test_has_no_strategy():
    assert "TF_CONFIG" not in os.environ
