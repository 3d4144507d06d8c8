"""A failure is an error that names its cause, never a hang, and it leaves the model whole."""

import copy
import io
import logging
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import traceback
import warnings

import psutil
import pytest
import torch
from plain import (
    Plain,
    assert_alike_everywhere,
    assert_same,
    batches,
    loss_of,
    mlp,
    on_each,
    replica_id,
    train,
    training_step,
)
from setups import CENTRAL_2, GLOO_3, MIRRORED_2, MIRRORED_3
from torch import nn
from tqdm import tqdm

import shoal


def work_for_ever():
    threading.Event().wait()


def assert_still_trains(strategy, model, optimizer):
    reference = copy.deepcopy((model, optimizer))
    train(Plain(), training_step(*reference), batches())
    train(strategy, training_step(model, optimizer), batches())
    assert_same((model, optimizer), reference)
    assert_alike_everywhere(strategy, model)


@pytest.fixture(params=[MIRRORED_3, GLOO_3, CENTRAL_2])
def several(request):
    return request.param


@pytest.fixture
def learner():
    model = mlp()
    return model, torch.optim.Adam(model.parameters())


class PeculiarError(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail = detail


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("moment", ["forward", "backward", "update", "end"])
def test_exception_in_a_step(several, learner, culprit, moment):
    model, optimizer = learner
    train(several, training_step(model, optimizer), batches([6]))
    before = copy.deepcopy(model)

    def fail_at(place):
        if place == moment and replica_id() == culprit:
            raise PeculiarError(7, detail="kept")

    def step(batch):
        optimizer.zero_grad()
        fail_at("forward")
        loss = loss_of(model, batch)
        loss.register_hook(lambda _: fail_at("backward"))
        loss.backward()
        fail_at("update")
        optimizer.step()
        fail_at("end")

    with pytest.raises(PeculiarError, match=rf"code 7\nRaised on replica {culprit} \(cpu\)") as caught:
        train(several, step, batches([6]))
    assert caught.value.detail == "kept"
    assert traceback.extract_tb(caught.tb)[-1].line == 'raise PeculiarError(7, detail="kept")'
    assert torch.equal(model[2].weight, before[2].weight) == (moment != "end")
    assert_still_trains(several, model, optimizer)


@pytest.mark.parametrize("culprit", [0, 1])
def test_exception_stops_replicas_that_are_busy(several, culprit):
    with pytest.raises(ZeroDivisionError):
        several.run(lambda: 1 / 0 if replica_id() == culprit else work_for_ever())
    assert on_each(several, replica_id) == list(range(several.num_replicas_in_sync))


def test_exception_that_cannot_be_pickled(two):
    def step():
        if replica_id():
            raise ValueError("holds", threading.Lock())

    with pytest.raises(RuntimeError, match=r"(?s)ValueError.*holds.*replica 1"):
        two.run(step)


@pytest.mark.parametrize("presser", [0, 1])
def test_control_c(several, learner, presser):
    model, optimizer = learner
    update, client = training_step(model, optimizer), os.getpid()

    def step(batch):
        update(batch)
        if replica_id() == presser:
            os.kill(client, signal.SIGINT)
        if replica_id():
            work_for_ever()

    with pytest.raises(KeyboardInterrupt):
        train(several, step, batches([6]))
    assert_still_trains(several, model, optimizer)


def test_replicas_that_disagree(several, learner):
    model, optimizer = learner

    def skips_backward(batch):
        loss = loss_of(model, batch)
        if replica_id() == 0:
            loss.backward()

    with pytest.raises(
        shoal.MismatchError, match=r"0 reached backward\(\).*test_failures.py, line \d+\)\n.*1 reached the end"
    ):
        train(several, skips_backward, batches([6]))
    with pytest.raises(shoal.MismatchError, match=r"float32 \(1,\).*\n.*float32 \(2,\)"):
        several.run(lambda: shoal.get_replica_context().all_reduce("sum", torch.ones(1 + replica_id())))
    assert_still_trains(several, model, optimizer)


def test_loss_computed_on_one_replica_only_is_local(two):
    def step():
        if replica_id() == 0:
            return nn.functional.cross_entropy(torch.zeros(2, 4), torch.tensor([1, -100])).exp().item()
        return 0.0

    assert on_each(two, step) == pytest.approx([4.0, 0.0])


def test_stepping_on_gradients_that_were_never_reduced(two, learner):
    model, optimizer = learner
    before = copy.deepcopy(model)

    def by_hand(batch, combine):
        gradients = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), combine(gradients), strict=True):
            weight.grad = gradient
        optimizer.step()

    def deferred(batch):
        with shoal.no_sync():
            loss_of(model, batch).backward()

    with pytest.raises(shoal.MismatchError, match=r"different gradient for `model.0.weight`"):
        train(two, lambda batch: by_hand(batch, lambda gradients: gradients), batches([5]))
    optimizer.zero_grad()
    train(two, deferred, batches([5]))
    for step_on_them in (optimizer.step, lambda: two.run(optimizer.step)):
        with pytest.raises(RuntimeError, match="never reduced"):
            step_on_them()
    assert_same(model, before)

    train(two, lambda batch: by_hand(batch, lambda g: shoal.get_replica_context().all_reduce("mean", g)), batches([5]))
    train(Plain(), training_step(before, torch.optim.Adam(before.parameters())), batches([5]))
    assert_same(model, before)


def test_step_that_captures_something_unpicklable(two, learner, tmp_path):
    model, optimizer = learner
    with open(tmp_path / "log", "w") as log, tqdm(file=io.StringIO()) as quiet, tqdm(leave=False) as bar:
        with pytest.raises(TypeError, match=r"`log`.*TextIOWrapper.*outside the step"):
            two.run(lambda: log.write("step"))
        with pytest.raises(TypeError, match=r"`bar\b.*progress bars"):
            two.run(lambda: bar.update())
        with pytest.raises(TypeError, match="`quiet"):
            two.run(lambda: quiet.update(1 + replica_id()))
    model[2].helpers = {"lock": threading.Lock()}
    for _ in range(2):
        with pytest.raises(TypeError, match=r"`model.2.helpers\['lock'\]`"):
            train(two, training_step(model, optimizer), batches([4]))
    del model[2].helpers
    assert_still_trains(two, model, optimizer)


def test_result_that_cannot_be_sent(two):
    with pytest.raises(TypeError, match="result cannot be sent"):
        two.run(threading.Lock)


def test_lazy_module(two):
    model = nn.LazyLinear(2)
    with pytest.raises(TypeError, match=r"`model.(weight|bias)` belongs to a lazy module"):
        two.run(lambda: model(torch.ones(3)))
    model(torch.ones(3))
    first, second = on_each(two, lambda: model(torch.ones(3)))
    assert torch.equal(first, second)


class FailsToLoad:
    def __reduce__(self):
        return divmod, (1, 0)


def test_object_that_a_helper_cannot_load(two, learner):
    model, optimizer = learner
    train(two, training_step(model, optimizer), batches([4]))
    model.broken = FailsToLoad()
    with pytest.raises(ZeroDivisionError, match=r"replica 1 \(cpu\), as it loaded the step"):
        train(two, training_step(model, optimizer), batches([4]))
    del model.broken
    assert_still_trains(two, model, optimizer)


class Moody(nn.Identity):
    def __getstate__(self):
        if self.is_upset:
            raise OSError("upset")
        return self.__dict__


def test_no_change_is_lost_when_looking_at_an_object_fails(two):
    model, other = Moody(), nn.Identity()
    model.is_upset = other.is_upset = False
    other.inner = model

    def step():
        return other.is_upset, model.value

    model.value = 1
    assert on_each(two, step) == [(False, 1)] * 2
    model.is_upset, model.value = True, 2
    with pytest.raises(OSError, match="upset"):
        two.run(step)
    model.is_upset = False
    assert on_each(two, step) == [(False, 2)] * 2
    with pytest.raises(OSError, match="upset"):
        two.run(lambda: setattr(model, "is_upset", replica_id() == 1))
    assert on_each(two, lambda: model.is_upset) == [False] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="Limits another process's memory.")
def test_no_memory_left(learner):
    model, optimizer = learner
    with MIRRORED_2.build() as strategy:
        helper = psutil.Process(on_each(strategy, os.getpid)[1])
        helper.rlimit(resource.RLIMIT_AS, (helper.memory_info().vms + (64 << 20), resource.RLIM_INFINITY))
        train(strategy, training_step(model, optimizer), batches([4]))
        before = copy.deepcopy(model)
        model.register_buffer("huge", torch.zeros(128 << 20, dtype=torch.uint8))
        with pytest.raises(MemoryError, match=r"(?s)No memory is left.*smaller model.*replica 1"):
            train(strategy, training_step(model, optimizer), batches([4]))
        del model.huge
        assert_same(model, before)
        assert_still_trains(strategy, model, optimizer)


@pytest.mark.parametrize(
    ("build", "others"),
    [
        pytest.param(MIRRORED_3.build, work_for_ever, id="shared memory, busy"),
        pytest.param(MIRRORED_3.build, replica_id, id="shared memory, waiting", marks=pytest.mark.slow),
        pytest.param(GLOO_3.build, work_for_ever, id="gloo, busy", marks=pytest.mark.slow),
        pytest.param(GLOO_3.build, replica_id, id="gloo, waiting"),
    ],
)
def test_replica_that_dies(build, others, learner, two):
    model, optimizer = learner
    with build() as strategy:
        helpers = [psutil.Process(pid) for pid in on_each(strategy, os.getpid)[1:]]
        train(strategy, training_step(model, optimizer), batches([6]))
        for _ in range(2):
            with pytest.raises(shoal.UnavailableError, match=r"replica 2 \(cpu\) was killed by SIGKILL"):
                strategy.run(lambda: os.kill(os.getpid(), signal.SIGKILL) if replica_id() == 2 else others())
        assert not any(helper.is_running() for helper in helpers)
    assert_still_trains(two, model, optimizer)


def test_frozen_replica_is_an_error_and_a_slow_one_is_not(monkeypatch):
    monkeypatch.setenv("SHOAL_HEARTBEAT_TIMEOUT", "0.01")
    with MIRRORED_2.build() as strategy:
        assert on_each(strategy, lambda: sum(range(30_000_000 * replica_id()))) == [0, 449999985000000]
        with pytest.raises(shoal.UnavailableError, match=r"replica 1 \(cpu\) has been frozen"):
            strategy.run(lambda: replica_id() and os.kill(os.getpid(), signal.SIGSTOP))


def test_prints_logs_and_warnings_reach_the_client(two, capsys, caplog):
    def step():
        if replica_id():
            print("x" * 3_000_000)
            print("no newline", end="", file=sys.stderr)
            logging.getLogger("mine").error("%d%% logged", 100)
            warnings.warn("from a helper", FutureWarning, stacklevel=1)

    with pytest.warns(FutureWarning, match="from a helper"):
        two.run(step)
    assert capsys.readouterr() == ("x" * 3_000_000 + "\n", "no newline")
    assert caplog.record_tuples == [("mine", logging.ERROR, "100% logged")]


KILLED_CLIENT = """
import os, threading, torch, shoal
strategy = shoal.MirroredStrategy(["cpu:0", "cpu:1", "cpu:2"])
if os.fork() == 0:  # As a DataLoader's worker would, it outlives the client for a while.
    os.read(0, 1), os._exit(0)
print(*strategy.local_results(strategy.run(os.getpid))[1:], flush=True)
strategy.run(lambda: threading.Event().wait())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a busy helper ends only when it next waits.")
def test_nothing_outlives_a_killed_client():
    shared_before = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        [sys.executable, "-c", KILLED_CLIENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as client:
        helpers = [os.pidfd_open(int(pid)) for pid in client.stdout.readline().split()]
        client.kill()
        assert len(helpers) == 2
        for helper in helpers:
            assert select.select([helper], [], [], 60)[0]
            os.close(helper)
    assert set(os.listdir("/dev/shm")) <= shared_before


def test_dropped_strategy_ends_its_helpers():
    strategy = MIRRORED_2.build()
    helper = psutil.Process(on_each(strategy, os.getpid)[1])
    del strategy
    assert not helper.is_running()
