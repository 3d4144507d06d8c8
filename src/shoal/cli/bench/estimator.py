"""What `Estimator.train` adds to a loop that is written by hand."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import final

import torch
from torch.nn.utils import parameters_to_vector

from shoal.cli.bench.contenders import REPLICAS, seconds_per_call
from shoal.cli.bench.measuring import Settings, Table
from shoal.cli.bench.workloads import WORKLOADS, Batch, loss_of, training_step
from shoal.estimator.config import RunConfig
from shoal.estimator.estimator import Estimator
from shoal.estimator.hooks import Hook, Run
from shoal.estimator.specs import EstimatorSpec
from shoal.strategies.base import Strategy
from shoal.strategies.mirrored import MirroredStrategy

_DIFFERENT_BATCHES, _FIRST_STEPS = 16, 10


def estimator(settings: Settings) -> Iterator[Table]:
    """The two take turns on one strategy, and must end with the same weights."""
    steps, fixed = Table("ms per step"), Table("ms for each call of train")
    with MirroredStrategy([f"cpu:{index}" for index in range(REPLICAS)]) as strategy:
        for workload in settings.workloads:
            turns = _Turns(strategy, workload, settings, steps)
            with tempfile.TemporaryDirectory() as folder:
                Estimator(turns.model_fn, folder, RunConfig(train_distribute=strategy)).train(turns.input_fn, [turns])
                fixed.add("the last checkpoint", workload, 1000 * (time.perf_counter() - turns.began))
    steps.add_ratio("Estimator", "by hand")
    yield from (steps, fixed)


@final
class _Turns(Hook):
    """After each of the Estimator's turns, it gives the other loop as many steps."""

    def __init__(self, strategy: Strategy, workload: str, settings: Settings, table: Table) -> None:
        self._strategy, self._workload, self._settings, self._table = strategy, workload, settings, table
        self._batches = [WORKLOADS[workload].batch() for _ in range(_DIFFERENT_BATCHES)]
        self._distributed = iter(strategy.distribute_dataset(itertools.cycle(self._batches)))
        self._length, self._turn_ends, self._rounds, self.began = _FIRST_STEPS, _FIRST_STEPS, -1, 0.0
        spec = self.model_fn()
        self._model, self._step = spec.model, training_step(spec.model, *spec.optimizers)

    def model_fn(self) -> EstimatorSpec:
        torch.manual_seed(0)
        model = WORKLOADS[self._workload].model()
        return EstimatorSpec(model, torch.optim.Adam(model.parameters()), loss_of)

    def input_fn(self) -> list[Batch]:
        return self._batches

    def after_step(self, run: Run) -> None:
        if run.step < self._turn_ends:
            return
        managed = (time.perf_counter() - self.began) / self._length
        by_hand = seconds_per_call(self._step_by_hand, self._length)
        self._rounds += 1
        if self._rounds:
            self._table.add("Estimator", self._workload, 1000 * managed)
            self._table.add("by hand", self._workload, 1000 * by_hand)
        if self._rounds == self._settings.rounds:
            torch.testing.assert_close(*(parameters_to_vector(each.parameters()) for each in (run.model, self._model)))
            run.stop()
        self._length = max(3, round(self._settings.seconds / by_hand))
        self._turn_ends, self.began = run.step + self._length, time.perf_counter()

    def _step_by_hand(self) -> float:
        strategy = self._strategy
        return float(strategy.reduce("mean", strategy.run(self._step, args=(next(self._distributed),))))
