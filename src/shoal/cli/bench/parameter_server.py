"""Parameter servers: steps beside TensorFlow's, and a table that no process holds."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from shoal.checkpoint.checkpoint import Checkpoint
from shoal.cli.bench.measuring import Settings, Table, take_turns
from shoal.cli.bench.workloads import WORKLOADS, loss_of, mlp
from shoal.cluster.ports import free_addresses
from shoal.parameter_server.coordinator import ClusterCoordinator
from shoal.parameter_server.partitioners import MinSizePartitioner
from shoal.strategies.parameter_server import ParameterServerStrategy

_WORKLOADS = "tiny", "wide", "rec"
_TABLE_ROWS = {"40 MB": 312_500, "400 MB": 3_125_000, "4 GB": 31_250_000}

Turn = Callable[[int], tuple[float, float]]
"""Runs so many steps, and returns the seconds that one took and the last loss."""


def parameter_server(settings: Settings) -> Iterator[Table]:
    """The time for each scheduled function, with two workers and one server. A step takes half a global batch."""
    table = Table("ms per scheduled function")
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Callable[[str], Turn]] = {
            name: partial(_shoal, stack.enter_context(ParameterServerStrategy(num_workers=2, shared_memory=shares)))
            for name, shares in (("shared memory", True), ("encrypted TCP", False))
        }
        if settings.tensorflow is not None:
            contenders["TensorFlow"] = stack.enter_context(_tensorflow(settings.tensorflow))
        for workload in ("empty", *(name for name in settings.workloads if name in _WORKLOADS)):
            turns = {name: contender(workload) for name, contender in contenders.items()}
            first_losses = {name: turn(1)[1] for name, turn in turns.items()}
            take_turns(table, workload, {name: _timing(turn) for name, turn in turns.items()}, settings, unit=1e-3)
            for name, turn in turns.items():  # Asynchronous runs reach different weights, but all must learn.
                if workload != "empty" and not turn(100)[1] < first_losses[name]:
                    raise RuntimeError(f"On {workload}, the loss has not fallen with {name}.")
    for name in list(contenders)[:2] if settings.tensorflow else ():
        table.add_ratio("TensorFlow", name)
    yield table


def can_hold_large_table() -> bool:
    free = psutil.virtual_memory().available, psutil.disk_usage(tempfile.gettempdir()).free
    return sys.platform == "linux" and min(free) > 8e9


def large_table(settings: Settings) -> Iterator[Table]:
    """The workload rec with sparse SGD and ever larger tables, on two servers and two workers."""
    table = Table("a table over two servers")
    for size, rows in _TABLE_ROWS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as coordinator:
            for name, figure in coordinator.submit(_train_table, rows, settings.rounds).result():
                table.add(name, size, figure)
    yield table


def _timing(turn: Turn) -> Callable[[int], float]:
    return lambda steps: turn(steps)[0]


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterator[Any]) -> torch.Tensor:
    optimizer.zero_grad()
    loss = loss_of(model, next(batches))
    loss.backward()
    optimizer.step()
    return loss


def _turn(coordinator: ClusterCoordinator, fn: Callable[..., Any], args: Any, steps: int) -> tuple[float, float]:
    began = time.perf_counter()
    for _ in range(steps):
        result = coordinator.schedule(fn, args)
    coordinator.join()
    return (time.perf_counter() - began) / steps, float(result.fetch())


def _half_batches(workload: str) -> Iterator[Any]:
    return itertools.cycle([[part.chunk(2)[0] for part in WORKLOADS[workload].batch()] for _ in range(16)])


def _sparse_rec(rows: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(rows, 32, sparse=True), nn.Flatten(), mlp(832, 256, 2))


def _shoal(strategy: ParameterServerStrategy, workload: str) -> Turn:
    coordinator = ClusterCoordinator(strategy)
    if workload == "empty":
        return partial(_turn, coordinator, lambda: torch.tensor(0.0), ())
    with strategy.scope():
        model = _sparse_rec(500_000) if workload == "rec" else WORKLOADS[workload].model()
        optimizer = (torch.optim.Adagrad if workload == "rec" else torch.optim.Adam)(model.parameters())
    batches = iter(coordinator.create_per_worker_dataset(partial(_half_batches, workload)))
    return partial(_turn, coordinator, _step, (model, optimizer, batches))


@contextlib.contextmanager
def _tensorflow(python: Path) -> Iterator[Callable[[str], Turn]]:
    def turn(workload: str, steps: int) -> Any:
        print(json.dumps([workload, steps]), file=peer.stdin, flush=True)
        if peer.stdout is None or not (line := peer.stdout.readline()):
            log.seek(0)
            raise RuntimeError(f"TensorFlow has failed under {python}:\n{log.read()}")
        return json.loads(line)

    script = Path(__file__).with_name("tensorflow_ps_peer.py")
    command = [str(python), str(script), json.dumps(list(map(str, free_addresses(3))))]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log, process_group=0, **pipes) as peer:
        try:
            yield lambda workload: partial(turn, workload)
        finally:
            os.killpg(peer.pid, signal.SIGKILL)


def _train_table(rows: int, rounds: int) -> list[tuple[str, float]]:
    def fresh_batches() -> Iterator[Any]:
        while True:
            yield torch.randint(rows, (256, 26)), torch.randint(2, (256,))

    def timed(name: str, *actions: Callable[[], Any]) -> Any:
        began, (result, *_) = time.perf_counter(), [action() for action in actions]
        figures.append((f"s to {name}", time.perf_counter() - began))
        return result

    figures: list[tuple[str, float]] = []
    strategy = ParameterServerStrategy(None, MinSizePartitioner(1 << 20, 2), num_workers=2, num_ps=2)
    with strategy, tempfile.TemporaryDirectory() as directory:
        coordinator = ClusterCoordinator(strategy)
        strategy.run(int)
        with strategy.scope():
            model = timed("create", partial(_sparse_rec, rows))
            optimizer = torch.optim.SGD(model.parameters())
        args = model, optimizer, iter(coordinator.create_per_worker_dataset(fresh_batches))
        times = [_turn(coordinator, _step, args, 200)[0] for _ in range(rounds + 1)]
        figures += [("ms per step", seconds * 1e3) for seconds in times[1:]]
        with Checkpoint(strategy, directory, model=model, optimizer=optimizer) as checkpoint:
            timed("save", partial(checkpoint.save, 1), checkpoint.wait)
            timed("restore", checkpoint.restore)
        coordinator_process = psutil.Process()
        tasks = sorted(coordinator_process.children(), key=lambda task: task.pid)[-4:]  # Servers are started first.
        for name, processes in ("coordinator", [coordinator_process]), ("worker", tasks[2:]), ("server", tasks[:2]):
            figures.append((f"peak MB, {name}", max(map(_peak_bytes, processes)) / 1e6))
    return figures


def _peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10
