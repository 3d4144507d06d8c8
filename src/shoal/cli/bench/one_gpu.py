"""What Shoal adds to a step on one accelerator."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

from shoal.cli.bench.contenders import seconds_per_call
from shoal.cli.bench.measuring import Settings, Table, take_turns
from shoal.cli.bench.workloads import WORKLOADS, Batch, Workload, training_step
from shoal.cli.transformer import Transformer
from shoal.runtime.devices import accelerators
from shoal.strategies.mirrored import MirroredStrategy

# The other workloads leave a GPU idle, waiting for Python.
_LARGE = Workload(
    lambda: Transformer(32_768, 512, 768, 12),
    lambda: (torch.randint(32_768, (8, 512)), torch.randint(32_768, (8, 512))),
)


def one_gpu(settings: Settings) -> Iterator[Table]:
    """The time of a training step, with its input coming from the host. Without an accelerator there is no table."""
    table = Table("ms per step on one accelerator")
    for device in accelerators()[:1]:
        for name, workload in {**{name: WORKLOADS[name] for name in settings.workloads}, "large lm": _LARGE}.items():
            steps = {"shoal": _shoal_step(workload, device), "plain": _plain_step(workload, device)}
            turns = {contender: partial(seconds_per_call, step) for contender, step in steps.items()}
            take_turns(table, name, turns, settings, unit=1e-3)
        table.add_ratio("shoal", "plain")
        yield table


def _training(workload: Workload, device: torch.device) -> tuple[Callable[[Batch], torch.Tensor], Iterator[Batch]]:
    model = workload.model().to(device)
    step = training_step(model, torch.optim.Adam(model.parameters()))
    return step, itertools.cycle([workload.batch() for _ in range(16)])


def _plain_step(workload: Workload, device: torch.device) -> Callable[[], float]:
    step, batches = _training(workload, device)

    def plain_step() -> float:
        inputs, labels = next(batches)
        return step((inputs.to(device), labels.to(device))).item()

    return plain_step


def _shoal_step(workload: Workload, device: torch.device) -> Callable[[], float]:
    (step, batches), strategy = _training(workload, device), MirroredStrategy([device])
    distributed = iter(strategy.distribute_dataset(batches))
    return lambda: strategy.reduce("mean", strategy.run(step, args=(next(distributed),))).item()
