"""The training loop."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol, final

from shoal.checkpoint.checkpoint import Checkpoint
from shoal.errors import UnavailableError
from shoal.estimator import weights
from shoal.estimator.hooks import Hook, Metrics, Run
from shoal.estimator.pacing import InStep, Pace, Scheduled, is_asynchronous
from shoal.estimator.reporting import Reporter
from shoal.estimator.specs import TrainSpec
from shoal.estimator.step import Update
from shoal.strategies.base import Strategy

if TYPE_CHECKING:
    from shoal.estimator.estimator import Estimator

_RETURNS_TO_A_CHECKPOINT = 3  # After that, the job itself is likely to be what brings its servers down.
_log = logging.getLogger("shoal")


class Follower(Protocol):
    """Gets checkpoints evaluated. Every task that trains calls it."""

    def resume(self, step: int) -> list[Metrics]:
        """Returns the evaluations so far."""

    def follow(self, step: int, *, is_last: bool) -> list[Metrics]:
        """`step` has been saved. Returns the evaluations that are new."""


@final
class Training:
    """One call to `train`, on one of the tasks that drive the strategy."""

    def __init__(self, estimator: "Estimator", strategy: Strategy, spec: TrainSpec, follower: Follower | None) -> None:
        self._estimator, self._strategy, self._spec, self._follower = estimator, strategy, spec, follower
        self._model = estimator._build_model(strategy)
        if not self._model.model.training:  # As pretrained models come. A part that is frozen with eval() stays so.
            self._model.model.train()
        self._update = Update(self._model, estimator.config, strategy.device)
        self._run = Run(strategy, self._model.model, self._model.optimizers, step=0)
        self._is_asynchronous = is_asynchronous(strategy)
        self._saved = 0

    def to_the_end(self, is_relative: bool) -> None:
        """With `is_relative`, `max_steps` counts from the step that is restored."""
        run, setbacks = self._run, Counter[int]()
        with ExitStack() as stack:
            resumed = stack.enter_context(ExitStack())
            pace, checkpoint = resumed.enter_context(self._resuming())
            last = (self._spec.max_steps or math.inf) + is_relative * run.step
            reporter = stack.enter_context(Reporter(self._estimator, self._strategy, run.step, last))
            run.evaluations = self._follower.resume(run.step) if self._follower else []
            self._call_hooks(lambda hook: hook.begin(run))
            if 0 < run.step < last and not any(each["global_step"] == run.step for each in run.evaluations):
                self._have_evaluated(is_last=False)
            while True:
                try:
                    self._loop(pace, checkpoint, reporter, last)
                    break
                except UnavailableError as error:
                    # A server that is back needs only the checkpoint. Replicas that are in step all have to restart.
                    setbacks[self._saved] += 1
                    if not (self._is_asynchronous and self._saved) or setbacks[self._saved] > _RETURNS_TO_A_CHECKPOINT:
                        raise
                    _log.warning("%s Going back to step %d.", error, self._saved)
                resumed.close()
                pace, checkpoint = resumed.enter_context(self._resuming())
                reporter.go_back(run.step)
            resumed.close()
            reporter.finish()
            self._have_evaluated(is_last=True)
            self._call_hooks(lambda hook: hook.end(run))

    def _loop(self, pace: Pace, checkpoint: Checkpoint, reporter: Reporter, last: float) -> None:
        run, schedulers, started = self._run, self._model.schedulers, self._run.step

        def catch_up() -> None:
            for outcome in pace.ended():
                run.step, run.loss = run.step + 1, outcome.loss
                reporter.add(outcome)
                self._call_hooks(lambda hook: hook.after_step(run))

        while started < last and not run.is_stopping:
            pace.start(started)
            started += 1
            for scheduler in schedulers:
                scheduler.step()
            catch_up()
            if checkpoint.maybe_save(started):
                self._saved = started
                catch_up()
                if started < last and not run.is_stopping:
                    self._have_evaluated(is_last=False)
            elif self._is_asynchronous and not self._saved:  # A lost server needs something to go back to.
                checkpoint.save(started)
                self._saved = started
        pace.settle()
        catch_up()
        if self._saved != started or not started:
            checkpoint.save(started)

    @contextmanager
    def _resuming(self) -> Iterator[tuple[Pace, Checkpoint]]:
        estimator, config, model = self._estimator, self._estimator.config, self._model
        kind = Scheduled if self._is_asynchronous else InStep
        pace = kind(self._strategy, config._task, self._update, self._spec.input_fn, estimator.params)
        with Checkpoint(
            self._strategy,
            estimator.model_dir,
            config.keep_checkpoint_max,
            every_steps=config.save_checkpoints_steps,
            every_seconds=config.save_checkpoints_secs,
            model=model.model,
            optimizer=tuple(model.optimizers),
            scheduler=tuple(model.schedulers),
            scaler=self._update.scaler,
            input=pace,
        ) as checkpoint:
            if (step := checkpoint.restore()) is None and estimator.warm_start_from is not None:
                weights.warm_start(self._strategy, model.model, estimator.warm_start_from)
            self._run.step = self._saved = step or 0
            yield pace, checkpoint

    def _have_evaluated(self, *, is_last: bool) -> None:
        if self._follower is None:
            return
        run, random_state = self._run, self._strategy._random_state()
        news = self._follower.follow(run.step, is_last=is_last)
        self._strategy._set_random_state(random_state)  # When evaluations happen must not change the training.
        for metrics in news:
            run.evaluations.append(metrics)
            self._call_hooks(lambda hook: hook.after_evaluate(run, run.evaluations[-1]))

    def _call_hooks(self, call: Callable[[Hook], None]) -> None:
        for hook in self._spec.hooks:
            call(hook)
        self._run.is_stopping = any(self._strategy._tasks.exchange("the hooks", self._run.is_stopping))
