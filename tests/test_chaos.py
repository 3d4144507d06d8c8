"""Jobs that are killed, frozen and pre-empted at seeded random points end as if undisturbed.

`pytest -m slow -s tests/test_chaos.py` prints the table of failures and times.
"""

import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from functools import cache

import psutil
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from plain import assert_same, batches, loss_of, mlp
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.collectives.star import Star
from shoal.collectives.wiring import ClusterWiring
from shoal.runtime.network import hosts
from shoal.testing import MultiProcessRunner, point

FAULTS_PER_JOB, STEPS_PER_LIFE, SAVE_EVERY = 5, 10, 3
STEPS = (FAULTS_PER_JOB + 2) * STEPS_PER_LIFE
TIMEOUT = 3
PHASES = "start-up", "recovery", "backward", "save", "between steps"


def place_tasks(on_one_host):
    if not on_one_host:
        hosts.host_identity = lambda: os.environ["TF_CONFIG"]


def job(where, replicas, on_one_host):
    """Every kind of state matters here: momentum, a schedule, dropout, batch statistics, order and half a gradient."""
    counters, phase = defaultdict(lambda: itertools.count(1)), "recovery"

    def reach(name):
        point(f"{name} {next(counters[name])}")

    for name in ("_open", "rm_file"):
        operation = getattr(LocalFileSystem, name)
        setattr(LocalFileSystem, name, lambda *args, do=operation, **kwargs: reach(phase) or do(*args, **kwargs))

    torch.manual_seed(0)
    random.seed(0)
    place_tasks(on_one_host)
    point("start-up")
    strategy = shoal.MultiWorkerMirroredStrategy(devices=[f"cpu:{index}" for index in range(replicas)])
    with strategy.scope():
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Dropout(0.2), mlp(torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    examples = TensorDataset(*batches([80], torch.float32)[0])
    data = strategy.distribute_dataset(DataLoader(examples, batch_size=12, shuffle=True))
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data, "losses": (losses := [])}
    checkpoint = shoal.Checkpoint(strategy, where, keep=1, every_steps=SAVE_EVERY, **objects)
    step = checkpoint.restore() or 0
    phase = "save"

    def train_step(batch, updates, name):
        loss = loss_of(model, batch) * random.uniform(0.5, 1.5)
        if shoal.get_replica_context().replica_id_in_sync_group % replicas == 0:
            loss.register_hook(lambda _: point(name))
        loss.backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    while step < STEPS:
        for batch in itertools.islice(data, STEPS - step):
            step += 1
            loss = strategy.run(train_step, args=(batch, step % 2 == 0, f"backward {next(counters['backward'])}"))
            losses.append(strategy.reduce("mean", loss).item())
            if step % 2 == 0:
                scheduler.step()
            checkpoint.maybe_save(step)
    return [strategy.state_dict(model), strategy.state_dict(optimizer), losses]


@cache
def undisturbed(workers, *layout):
    with tempfile.TemporaryDirectory() as where:
        return MultiProcessRunner(job, {"worker": workers}, args=(where, *layout)).run()["worker 0"]


def run_until(runner, phase, victim, draw):
    if phase == "recovery":  # From the chief's lease, through each file, to the end of the lease.
        runner.wait_for(f"recovery {draw.randint(1, 7)}", "worker 0")
    elif phase == "save":  # From the marker of a first save, through its commit, to the end of its clean-up.
        runner.wait_for(f"save {draw.randint(1, 16)}", "worker 0")
    elif phase == "backward":
        runner.wait_for(f"backward {draw.randint(1, STEPS_PER_LIFE)}", victim)
    else:
        runner.wait_for(*(["start-up"] if phase == "start-up" else [f"backward {draw.randint(2, 6)}", victim]))
        runner.resume()
        time.sleep(draw.uniform(0, 0.1 if phase == "start-up" else 0.01))  # Not a wait: it picks an instant.


def strike(runner, phase, fault, draw):
    """Starts the job, harms one task, checks how the others end, and returns the seconds that they took."""
    victim = draw.choice(runner.tasks)
    others = [task for task in runner.tasks if task != victim]
    timeouts = {"SHOAL_HEARTBEAT_TIMEOUT": fault == "freeze", "SHOAL_STARTUP_TIMEOUT": phase == "start-up"}
    runner.start(env={name: TIMEOUT for name, applies in timeouts.items() if applies})
    run_until(runner, phase, victim, draw)
    tasks = [psutil.Process(runner.pid(task)) for task in runner.tasks]
    processes = [process for task in tasks for process in (task, *task.children(recursive=True))]
    start = time.monotonic()
    if fault == "freeze":
        runner.freeze(victim)
    else:
        runner.kill(victim, signal=signal.SIGKILL if fault == "kill" else signal.SIGTERM)
    runner.resume(*others)
    outcomes = runner.wait(*(runner.tasks if fault == "pre-empt" else others))
    seconds = time.monotonic() - start
    if fault == "freeze" and draw.random() < 0.5:
        runner.resume(victim)
        outcomes |= runner.wait(victim)
    elif fault == "freeze":
        runner.kill(victim)
    for outcome in outcomes.values():
        assert outcome.status == 143 if fault == "pre-empt" else type(outcome.error) is shoal.UnavailableError, outcome
        assert "damaged" not in outcome.output
    assert all(map(has_ended, processes))
    return seconds


def has_ended(process):
    """A helper dies a moment after its client, and nothing here can wait for it but by looking."""
    deadline = time.monotonic() + 30
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass
    return True


def survive(faults, draw, where, workers, *layout):
    """Runs one job through these faults, and gives the seconds that each took to end it."""
    with MultiProcessRunner(job, {"worker": workers}, args=(where, *layout)) as runner:
        runner.wait_for(f"backward {2 * SAVE_EVERY + 1}")  # There is a checkpoint to recover from.
        for task in runner.tasks:
            runner.freeze(task)
        for task in runner.tasks:
            runner.kill(task)
        times = [(phase, fault, strike(runner, phase, fault, draw)) for phase, fault in faults]
        runner.start()
        results = runner.join()
    for result in results.values():
        assert_same(result, undisturbed(workers, *layout), rtol=0, atol=0)
    assert len(result[2]) == STEPS
    return times


def test_a_sample(tmp_path):
    faults = [("save", "kill"), ("recovery", "kill"), ("backward", "freeze"), ("between steps", "kill")]
    survive(faults, random.Random(0), tmp_path, 2, 1, True)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker 0", "worker 1"])
@pytest.mark.parametrize(
    ("on_one_host", "at"),
    [(True, "connect 1"), (True, "share_descriptor 1"), (False, "connect 1"), (False, "connect 2")],
)
def test_a_kill_while_the_tasks_are_connecting(victim, on_one_host, at):
    def task():
        def pause_at(cls, name):
            method, calls = getattr(cls, name), itertools.count(1)
            setattr(cls, name, lambda *args: point(f"{name} {next(calls)}") or method(*args))

        pause_at(ClusterWiring, "connect")
        pause_at(Star, "share_descriptor")
        place_tasks(on_one_host)
        shoal.MultiWorkerMirroredStrategy(devices=["cpu"]).run(lambda: None)

    with MultiProcessRunner(task, {"worker": 2}, timeout=20) as runner:
        runner.wait_for(at)
        runner.kill(victim)
        (survivor,) = (outcome for task, outcome in runner.wait().items() if task != victim)
    assert type(survivor.error) is shoal.UnavailableError, survivor.output
    assert victim in str(survivor.error)


@pytest.fixture(scope="module")
def table():
    rows = defaultdict(list)
    yield rows
    print("\n\n| Failure | During | Cases | Seconds until the others had exited: median | Longest |")
    for (fault, phase), times in sorted(rows.items()):
        print(f"| {fault} | {phase} | {len(times)} | {statistics.median(times):.2f} | {max(times):.2f} |")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(25))
def test_a_hundred_kills_and_freezes(seed, table, tmp_path):
    draw = random.Random(seed)
    workers, replicas = (2, 2) if seed % 10 == 9 else (2 + seed % 2, 1)
    faults = [(draw.choice(PHASES), draw.choice(["kill", "kill", "freeze"])) for _ in range(FAULTS_PER_JOB - 1)]
    faults.append(("between steps", "pre-empt"))
    for phase, fault, seconds in survive(faults, draw, tmp_path, workers, replicas, seed % 3 != 2):
        table[fault, phase].append(seconds)
