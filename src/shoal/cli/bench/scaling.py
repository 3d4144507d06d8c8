"""Each public call and command, at a small size, a usual one, and ten times that."""

import itertools
import math
import statistics
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from shoal.checkpoint.checkpoint import Checkpoint
from shoal.cli.bench.contenders import seconds_per_call
from shoal.cli.bench.measuring import Settings, Table
from shoal.cli.bench.workloads import WORKLOADS, loss_of, mlp, training_step
from shoal.estimator.config import RunConfig
from shoal.estimator.estimator import Estimator
from shoal.estimator.specs import EstimatorSpec
from shoal.parameter_server.coordinator import ClusterCoordinator
from shoal.strategies.base import Strategy
from shoal.strategies.default import get_replica_context
from shoal.strategies.mirrored import MirroredStrategy
from shoal.strategies.parameter_server import ParameterServerStrategy
from shoal.values.variables import Variable

_FACTORS = {"a hundredth": 0.01, "usual": 1, "ten times": 10}
_COMMANDS = {"python -c pass": ["-c", "pass"], "import shoal": ["-c", "import shoal"]}
_COMMANDS |= {"shoal --help": ["-m", "shoal", "--help"], "import torch": ["-c", "import torch"]}

Calls = Iterator[tuple[str, Callable[[], object]]]
"""What to time, by name. Each is timed before the next is made."""


def scaling(settings: Settings) -> Iterator[Table]:
    """On two replicas, or two workers and a server."""
    table = Table("ms for a call, by its usual size")
    with MirroredStrategy(["cpu:0", "cpu:1"]) as strategy, ParameterServerStrategy(num_workers=2) as servers:
        for each in (strategy, servers):
            each.run(int)
        cases: list[tuple[int, str, Callable[[int], Calls]]] = [
            (50, "MB", partial(_large_tensors, strategy)),
            (200, "tensors", partial(_many_tensors, strategy)),
            (200, "variables", partial(_variables, strategy)),
            (100, "calls in a step", partial(_meetings, strategy)),
            (10_000, "examples", partial(_examples, strategy)),
            (10_000, "functions", partial(_scheduling, ClusterCoordinator(servers))),
        ]
        for (usual, unit, calls), (column, factor) in itertools.product(cases, _FACTORS.items()):
            for name, call in calls(math.ceil(usual * factor)):
                _measure(table, f"{name}, {usual:,} {unit}", column, call, settings)
    for cells in table.figures.values():
        cells["growth"] = [statistics.median(cells["ten times"]) / statistics.median(cells["usual"])]
    yield table


def start_up(settings: Settings) -> Iterator[Table]:
    """The commands, and what more replicas cost."""
    commands, replicas = Table("ms for a command"), Table("ms, by the number of replicas")
    for name, arguments in _COMMANDS.items():
        command = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        _measure(commands, name, "time", command, settings)
    for count in (2, 4, 8):
        for name, call in _replicas(count):
            _measure(replicas, name, str(count), call, settings)
    yield from (commands, replicas)


def _measure(table: Table, row: str, column: str, call: Callable[[], object], settings: Settings) -> None:
    """A call that outlasts a turn, or that can only be a first, is timed once."""
    first = seconds_per_call(call, 1)
    is_once = "first" in row or first > 3 * settings.seconds
    count = max(1, int(settings.seconds / 10 / first))
    for seconds in [first] if is_once else (seconds_per_call(call, count) for _ in range(settings.rounds)):
        table.add(row, column, 1000 * seconds)


def _large_tensors(strategy: Strategy, megabytes: int) -> Calls:
    batch = torch.ones(250 * megabytes, 1000)
    batches = iter(strategy.distribute_dataset(itertools.repeat(batch)))
    yield "for scale: clone", batch.clone
    yield "split", partial(next, batches)
    parts = next(batches)
    yield "run, sending it", partial(strategy.run, len, (parts,))
    yield "run, sending and returning it", partial(strategy.run, lambda part: part, (parts,))
    yield "reduce", partial(strategy.reduce, "mean", parts)
    yield "gather", partial(strategy.gather, parts)


def _many_tensors(strategy: Strategy, tensors: int) -> Calls:
    with strategy.scope():
        model, plain = (mlp(*[24] * (tensors // 2 + 1)) for _ in range(2))
    optimizer, batch = torch.optim.Adam(model.parameters()), (torch.randn(64, 24), torch.randint(24, (64,)))
    step = partial(strategy.run, training_step(model, optimizer), tuple(strategy.distribute_dataset([batch])))
    yield "for scale: a plain step", partial(training_step(plain, torch.optim.Adam(plain.parameters())), batch)
    yield "the first two steps", lambda: (step(), step())
    yield "a step", step
    yield "state_dict", partial(strategy.state_dict, model)
    results = strategy.run(lambda: [weight.grad for weight in model.parameters()])
    yield "reduce", partial(strategy.reduce, "mean", results)
    with (
        tempfile.TemporaryDirectory() as folder,
        Checkpoint(strategy, folder, model=model, optimizer=optimizer) as checkpoint,
    ):
        yield "save and wait", lambda: (checkpoint.save(1), checkpoint.wait())  # type: ignore[func-returns-value]
        yield "restore and step", lambda: (checkpoint.restore(), step())


def _variables(strategy: Strategy, count: int) -> Calls:
    for synchronization in ("on_write", "on_read"):
        with strategy.scope():
            variables = [Variable(0.0, synchronization=synchronization, aggregation="sum") for _ in range(count)]
        strategy.run(_add_to_each, (variables,))
        yield f"assign_add {synchronization}", partial(strategy.run, _add_to_each, (variables,))
    yield "read on_read", lambda: [variable.read_value() for variable in variables]


def _add_to_each(variables: list[Any]) -> None:
    for variable in variables:
        variable.assign_add(1.0)


def _meetings(strategy: Strategy, count: int) -> Calls:
    def step(method: str, *arguments: Any) -> None:
        for _ in range(count):
            getattr(get_replica_context(), method)(*arguments)

    yield "merge_call", partial(strategy.run, step, ("merge_call", id))
    yield "all_gather", partial(strategy.run, step, ("all_gather", torch.ones(8), 0))


def _examples(strategy: Strategy, count: int) -> Calls:
    def model_fn() -> EstimatorSpec:
        model = WORKLOADS["tiny"].model()
        return EstimatorSpec(model, torch.optim.Adam(model.parameters()), loss_of)

    loader = DataLoader(TensorDataset(torch.randn(count, 784), torch.randint(10, (count,))), batch_size=100)
    yield "for scale: a DataLoader", partial(deque, loader, 0)
    yield "an epoch of input", partial(deque, strategy.distribute_dataset(loader), 0)
    with tempfile.TemporaryDirectory() as folder:
        estimator = Estimator(model_fn, folder, RunConfig(train_distribute=strategy, tensorboard=False))
        estimator.train(lambda: loader, max_steps=1)
        yield "evaluate", partial(estimator.evaluate, lambda: loader)
        yield "predict", lambda: deque(estimator.predict(lambda: loader), 0)


def _scheduling(coordinator: ClusterCoordinator, count: int) -> Calls:
    yield "schedule and fetch", lambda: coordinator.fetch([coordinator.schedule(abs, (n,)) for n in range(count)])


def _replicas(count: int) -> Calls:
    def start() -> None:
        started.append(stack.enter_context(MirroredStrategy([f"cpu:{index}" for index in range(count)])))
        started[0].run(int)

    started: list[Strategy] = []
    with ExitStack() as stack:
        yield "until the first run has ended", start
        (strategy,), model = started, WORKLOADS["tiny"].model()
        batches = tuple(strategy.distribute_dataset([WORKLOADS["tiny"].batch()]))
        yield "an empty run", partial(strategy.run, lambda: None)
        step = training_step(model, torch.optim.Adam(model.parameters()))
        yield "a step of tiny", partial(strategy.run, step, batches)
