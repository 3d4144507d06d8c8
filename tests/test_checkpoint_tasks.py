"""Checkpoints of several tasks, and signals, with real processes."""

import os
import random
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from plain import Plain, assert_same, batches, mlp, train, training_step

import shoal
from shoal.checkpoint import directory, reading
from shoal.plain_data import Rows
from shoal.testing import MultiProcessRunner, point

EXACT = {"rtol": 0, "atol": 0}


def on_two_tasks(fn, *args):
    return list(MultiProcessRunner(fn, {"worker": 2}, args=args).run().values())


def join():
    strategy = shoal.MultiWorkerMirroredStrategy(devices=["cpu"])
    return strategy, strategy.cluster_resolver.task_id


def trained(strategy, seed):
    torch.manual_seed(seed)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(strategy, training_step(model, optimizer), batches())
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared directory", "on the chief only"])
def test_each_task_gets_its_own_state_back(is_shared, tmp_path):
    def task():
        strategy, rank = join()
        reading.PIECE = 100_000
        where = tmp_path / str(0 if is_shared else rank)
        saved = trained(strategy, 0)
        random.seed(rank)
        shoal.Checkpoint(strategy, where, **saved, own={"rank": torch.tensor(rank)}).save(5)
        expected = [saved["model"], saved["optimizer"], {"rank": torch.tensor(rank)}, random.random()]
        fresh = trained(strategy, 1)
        own = {}
        assert shoal.Checkpoint(strategy, where, **fresh, own=own).restore() == 5
        assert_same([fresh["model"], fresh["optimizer"], own, random.random()], expected, **EXACT)

    on_two_tasks(task)
    assert os.listdir(tmp_path) == ["0"]
    alone = trained(Plain(), 1)
    shoal.Checkpoint(shoal.get_strategy(), tmp_path / "0", **alone, own=(own := {})).restore()
    assert_same([alone, own], [trained(Plain(), 0), {"rank": torch.tensor(0)}])


def test_tasks_restore_one_step_or_all_fail(tmp_path):
    def save(name, *steps):
        for step in steps:
            with shoal.Checkpoint(shoal.get_strategy(), tmp_path / name, state={"at": torch.tensor(step)}) as saver:
                saver.save(step)

    for name, steps in {"both": (1, 2), "stale": (1,), "damaged": (1, 2)}.items():
        save(name, *steps)
    (tmp_path / "damaged/000002-step-2/state.safetensors").write_bytes(b"")

    def task():
        strategy, rank = join()

        def restore(*names, state=None):
            step = shoal.Checkpoint(strategy, tmp_path / names[rank], state=(state := state or {})).restore()
            return step, state.get("at")

        assert restore("empty", "empty") == (None, None)
        assert restore("both", "stale") == restore("both", "damaged") == (2, 2)
        assert restore("damaged", "both") == (1, 1)
        for names in (("empty", "both"), ("stale", "both")):
            with pytest.raises(RuntimeError, match="Task 1 has the checkpoint 000002-step-2, which is newer"):
                restore(*names)
        with pytest.raises(ValueError, match="belongs to another model"):
            restore("both", "both", state=torch.nn.Linear(1, 1) if rank else (untouched := {"at": 7}))
        assert rank or untouched == {"at": 7}

    on_two_tasks(task)


class Sharded(Rows):
    """Reading it takes every task."""

    shape, dtype = torch.Size([1 << 23, 1]), torch.float32

    def __init__(self, strategy):
        self._tasks = strategy._tasks

    def read(self, start, stop):
        return torch.full([stop - start, 1], float(sum(self._tasks.exchange(f"rows from {start}", 1))))


def test_a_save_that_fails_on_one_task_fails_on_all(tmp_path):
    def task():
        strategy, rank = join()
        checkpoint = shoal.Checkpoint(strategy, tmp_path, state=(state := {"table": Sharded(strategy)}))
        checkpoint.save(1)
        checkpoint.wait()

        def fill_the_disk(self, folder, name, pieces):
            next(iter(pieces))
            raise OSError("disk full")

        directory.Directory.write = fill_the_disk
        with pytest.raises(OSError, match="disk full"):
            checkpoint.save(2)
        state.clear()
        checkpoint.save(3)
        with pytest.raises(OSError, match="disk full"):
            checkpoint.wait()
        state["bad"] = print if rank else 0
        with pytest.raises(TypeError, match="`bad` is a builtin_function"):
            checkpoint.save(4)
        with pytest.raises(shoal.MismatchError, match=r"(?s)save\(5\).*save\(6\)"):
            checkpoint.save(5 + rank)
        return checkpoint.restore(), state["table"].unique().tolist()

    assert on_two_tasks(task) == [(1, [2.0])] * 2
    assert os.listdir(tmp_path) == ["000001-step-1"]


def test_the_chiefs_clock_decides_and_most_calls_are_silent(tmp_path):
    def task():
        strategy, rank = join()
        with shoal.Checkpoint(strategy, tmp_path, every_seconds=3600 if rank else 0) as checkpoint:
            has_saved = checkpoint.maybe_save(1)
        exchanges, exchange = [], strategy._tasks.exchange
        strategy._tasks.exchange = lambda call, value: exchanges.append(call) or exchange(call, value)
        with shoal.Checkpoint(strategy, tmp_path, every_seconds=0 if rank else 3600) as checkpoint:
            assert not any(map(checkpoint.maybe_save, range(2, 1000)))
        return has_saved, len(exchanges) < 500

    assert on_two_tasks(task) == [(True, True)] * 2


def count_for_ever(where, **options):
    strategy, _ = join()
    write = directory.Directory.write
    directory.Directory.write = lambda *args: point("writing") or write(*args)
    checkpoint = shoal.Checkpoint(strategy, where, state=(state := {"step": 0}), **options)
    try:
        while True:
            state["step"] += 1
            point(f"step {state['step']}")
            checkpoint.maybe_save(state["step"])
    finally:
        print(f"left at {state['step']}.")


@pytest.mark.parametrize(
    ("workers", "victim", "number", "at", "options"),
    [
        (1, "worker 0", signal.SIGTERM, "step 5", {}),
        (2, "worker 1", signal.SIGUSR1, "step 5", {}),
        (2, "worker 0", signal.SIGTERM, "writing", {"every_steps": 1}),
    ],
)
def test_a_signal_to_one_task_saves_and_ends_all(workers, victim, number, at, options, tmp_path):
    with MultiProcessRunner(count_for_ever, {"worker": workers}, args=(tmp_path,), kwargs=options) as runner:
        runner.kill(victim, at=at, signal=number)
        runner.wait_for("writing", "worker 0")
        runner.kill(victim, signal=number)  # Schedulers and launchers may each send one.
        outcomes = runner.wait().values()
    step = shoal.Checkpoint(shoal.get_strategy(), tmp_path, state=(state := {})).restore()
    assert state == {"step": step}
    assert [(outcome.status, f"left at {step}." in outcome.output) for outcome in outcomes] == [(143, True)] * workers


@pytest.mark.parametrize("ending", ["only save", "closed", "dropped", "closed with one held back"])
def test_sigterm_is_not_swallowed_when_no_maybe_save_can_follow(ending, tmp_path):
    def task():
        checkpoint = shoal.Checkpoint(shoal.get_strategy(), tmp_path)
        with checkpoint if ending.startswith("closed") else nullcontext():
            (checkpoint.save if ending == "only save" else checkpoint.maybe_save)(1)
            if ending.endswith("held back"):
                signal.raise_signal(signal.SIGTERM)
        if ending == "dropped":
            del checkpoint
        if not ending.endswith("held back"):
            signal.raise_signal(signal.SIGTERM)

    with MultiProcessRunner(task, {"worker": 1}) as runner:
        assert runner.wait()["worker 0"].status == -signal.SIGTERM


SIGNALS_ITS_WHOLE_FAMILY = """
import signal, subprocess, sys, psutil, shoal, torch
signal.signal(signal.SIGTERM, lambda *_: print("the script's own handler ran"))
strategy = shoal.MirroredStrategy(["cpu:0", "cpu:1"])
dataset = strategy.distribute_dataset(torch.utils.data.DataLoader(range(1000), batch_size=2, num_workers=1))
checkpoint = shoal.Checkpoint(strategy, sys.argv[1], data=dataset)
for step, batch in enumerate(dataset, 1):
    if step == 3:
        family = [str(process.pid) for process in [*psutil.Process().children(recursive=True), psutil.Process()]]
        subprocess.run(["sh", "-c", 'kill -s "$@"', "sh", sys.argv[2].removeprefix("SIG"), *family], check=True)
    strategy.run(torch.sum, args=(batch,))
    checkpoint.maybe_save(step)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_every_process_as_slurm_sends_it(name, tmp_path):
    finished = subprocess.run(
        [sys.executable, "-c", SIGNALS_ITS_WHOLE_FAMILY, tmp_path, name], capture_output=True, text=True
    )
    assert (finished.returncode, os.listdir(tmp_path)) == (143, ["000001-step-3"]), finished.stderr
    assert ("own handler ran" in finished.stdout) == (name == "SIGTERM")
