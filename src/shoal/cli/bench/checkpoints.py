"""The time for which a checkpoint stops training."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from shoal.checkpoint.checkpoint import Checkpoint
from shoal.cli.bench.measuring import Settings, Table
from shoal.cli.bench.workloads import mlp, training_step
from shoal.strategies.mirrored import MirroredStrategy

_WIDTHS = 1024, *[2048] * 10, 1024
"""42 million weights, which with Adam's two moments take 503 MB. Shoal also saves their gradients."""


def checkpoints(settings: Settings) -> Iterator[Table]:
    """Saving a model and its optimizer under the current directory, since the temporary one may be in memory."""
    stops, costs = Table("ms that saving 500 MB stops training"), Table("ms around that save")
    with MirroredStrategy(["cpu:0", "cpu:1"]) as strategy, tempfile.TemporaryDirectory(dir=".") as folder:
        model = mlp(*_WIDTHS)
        optimizer = torch.optim.Adam(model.parameters())
        checkpoint = Checkpoint(strategy, folder, keep=1, model=model, optimizer=optimizer)
        batches = strategy.distribute_dataset([(torch.randn(64, _WIDTHS[0]), torch.randint(10, (64,)))])
        train = partial(strategy.run, training_step(model, optimizer), tuple(batches))

        def torch_save() -> None:
            with Path(folder, "state.pt").open("wb") as file:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())

        for _ in range(3):
            train()
        costs.add("Shoal's first save, which maps its memory", "time", _time(partial(checkpoint.save, 0)))
        checkpoint.wait()
        for number in range(1, 1 + settings.rounds):
            costs.add("a step", "time", _time(train))
            stops.add("torch.save and fsync", "time", _time(torch_save))
            Path(folder, "state.pt").unlink()
            train()
            stops.add("shoal", "time", _time(partial(checkpoint.save, number)))
            costs.add("a step while Shoal writes", "time", during := _time(train))
            costs.add("until Shoal has written", "time", during + _time(checkpoint.wait))
    stops.add_ratio("shoal", "torch.save and fsync")
    yield from (stops, costs)


def _time(fn: Callable[[], object]) -> float:
    start = time.perf_counter()
    fn()
    return (time.perf_counter() - start) * 1e3
