"""`train_and_evaluate`: what the trainers do about evaluation, and what an evaluator does."""

import dataclasses
import logging
import math
import time
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import final

from shoal.checkpoint.agreement import on_chief
from shoal.checkpoint.checkpoint import Checkpoint
from shoal.cluster.timeouts import heartbeat_timeout, startup_timeout
from shoal.errors import UnavailableError
from shoal.estimator import weights
from shoal.estimator.estimator import Estimator
from shoal.estimator.evaluation import Inference
from shoal.estimator.hooks import Hook, Metrics
from shoal.estimator.model_dir import Heartbeat, Listener, file_of
from shoal.estimator.reporting import EvaluationReporter
from shoal.estimator.specs import EvalSpec, TrainSpec
from shoal.estimator.training import Training
from shoal.strategies.base import Strategy
from shoal.strategies.default import default_strategy

_CHIEF, _EVALUATOR, _RECORDS = "chief.json", "evaluator.json", "evaluations"
_log = logging.getLogger("shoal")


def train_and_evaluate(estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec) -> Metrics | None:
    """Trains, and evaluates the checkpoints: on the evaluator task if there is one, and otherwise between steps.

    Every task calls it, or else one standalone client does. Calling it again resumes the job.

    Returns:
        The last checkpoint's metrics, on the tasks that evaluated it and on a standalone client. Elsewhere None.
    """
    if not (isinstance(train_spec, TrainSpec) and isinstance(eval_spec, EvalSpec)):
        given = f"{type(train_spec).__name__} and a {type(eval_spec).__name__}"
        raise TypeError(f"train_and_evaluate takes a TrainSpec and then an EvalSpec, and got a {given}.")
    strategies = estimator._strategies
    if estimator.config.remote_cluster is not None:
        results = estimator._remotely(partial(_as_remote_task, train_spec, eval_spec), with_evaluator=True)
        return next(filter(None, results.values()), None)
    if estimator.config.task_type == "evaluator":
        with strategies.working(strategies.for_evaluation()), ExitStack() as stack:
            return _follow_checkpoints(estimator, _Evaluations(estimator, eval_spec, stack), train_spec.max_steps)
    with strategies.working(strategies.for_training()) as strategy, ExitStack() as stack:
        follower = _Trainers(estimator, strategy, eval_spec, train_spec.max_steps, stack)
        Training(estimator, strategy, train_spec, follower).to_the_end(is_relative=False)
    return follower.final_metrics


def _as_remote_task(train_spec: TrainSpec, eval_spec: EvalSpec, estimator: Estimator) -> Metrics | None:
    hooks = train_spec.hooks if estimator.config.is_chief else [Hook()]
    return train_and_evaluate(estimator, dataclasses.replace(train_spec, hooks=hooks), eval_spec)


@final
class _Evaluations:
    """Evaluates the newest checkpoint, exports it, and last of all records that."""

    def __init__(self, estimator: Estimator, spec: EvalSpec, stack: ExitStack) -> None:
        self._estimator, self._spec, self._stack, self._began = estimator, spec, stack, -math.inf

    @cached_property
    def strategy(self) -> Strategy:
        return self._estimator._strategies.for_evaluation()

    @cached_property
    def _inference(self) -> Inference:
        return Inference(self._estimator, self.strategy)

    @cached_property
    def _reporter(self) -> EvaluationReporter:
        index = self._estimator.config.task_id
        reporter = EvaluationReporter(self._estimator, f"eval_{index}" if index else "eval")
        return self._stack.enter_context(closing(reporter))

    def is_throttled(self) -> bool:
        return time.monotonic() - self._began < self._spec.throttle_secs

    def evaluate(self) -> Metrics:
        estimator, spec, self._began = self._estimator, self._spec, time.monotonic()
        config, files = estimator.config, estimator._files
        with weights.newest(self.strategy, estimator.model_dir) as stored:
            metrics = self._inference.evaluate(stored, spec.input_fn, spec.steps)
            if config.is_chief:
                self._reporter.add(metrics)
            if config.is_chief and not config.task_id:
                for exporter in spec.exporters:
                    exporter.export(files, stored, metrics)
                files.write(file_of(_RECORDS, stored.step, ".json"), metrics)
        return metrics


@final
class _Trainers:
    """The trainers' `Follower`. They evaluate by themselves unless an evaluator is listed, or has shown itself."""

    def __init__(
        self, estimator: Estimator, strategy: Strategy, spec: EvalSpec, max_steps: int | None, stack: ExitStack
    ) -> None:
        self._files, self._tasks, self._task = estimator._files, strategy._tasks, estimator.config._task
        self._evaluations, self._max_steps, self._stack = _Evaluations(estimator, spec, stack), max_steps, stack
        self._heartbeat: Heartbeat | None = None
        self._known: set[int] = set()
        self.final_metrics: Metrics | None = None

    def resume(self, step: int) -> list[Metrics]:
        def look_around() -> list[Metrics]:
            for later in self._files.steps(_RECORDS, ".json"):
                if later > step:  # Those steps are going to be taken again.
                    self._files.remove(file_of(_RECORDS, later, ".json"))
            self._evaluator = Listener(self._files, _EVALUATOR)
            if self._task.cluster:
                self._heartbeat = self._stack.enter_context(Heartbeat(self._files, _CHIEF))
            return self._news(step)

        return list(on_chief(self._tasks, "Reading the evaluations", look_around))

    def follow(self, step: int, *, is_last: bool) -> list[Metrics]:
        ask = partial(on_chief, self._tasks, "Looking for the evaluator")
        if is_last and self._heartbeat is not None:
            self._heartbeat.tell(last_step=step, max_steps=self._max_steps)
        # Some platforms end the job with the chief, so it stays until the evaluator is done.
        while (turn := ask(partial(self._whose_turn, step, is_last))) == "wait":
            self._files.pause()
        if self.final_metrics is not None and self.final_metrics["global_step"] != step:
            self.final_metrics = None
        if turn == "trainers" and self.final_metrics is None:
            is_shared = self._evaluations.strategy._tasks.size > 1
            own = self._evaluations.evaluate() if is_shared or self._tasks.rank == 0 else None
            self.final_metrics = self._tasks.exchange("the metrics", own)[0]
        return list(ask(partial(self._news, step)))

    def _whose_turn(self, step: int, is_last: bool) -> str:
        silence, is_listed = self._evaluator.silence(), self._task.cluster.num_tasks("evaluator")
        is_there = is_listed or self._evaluator.news
        # An evaluator may have come and gone since the last look. A record from an earlier run proves no such thing.
        if (is_there or step not in self._known) and self._files.read(file_of(_RECORDS, step, ".json")):
            return "nobody"
        if not is_there:
            return "trainers" if is_last or not self._evaluations.is_throttled() else "nobody"
        if silence < (startup_timeout() if is_listed else heartbeat_timeout()):
            return "wait" if is_last else "nobody"
        _log.warning("The evaluator has been silent for %.0f s, so the trainers evaluate step %d.", silence, step)
        if not is_listed:
            self._files.remove(_EVALUATOR)
        return "trainers"

    def _news(self, step: int) -> list[Metrics]:
        steps = [each for each in self._files.steps(_RECORDS, ".json") if each <= step and each not in self._known]
        self._known.update(steps)
        return [self._files.read(file_of(_RECORDS, each, ".json")) for each in steps]


def _follow_checkpoints(estimator: Estimator, evaluations: _Evaluations, max_steps: int | None) -> Metrics:
    """An evaluator's work. Checkpoints that come while it is busy or throttled are passed over, but for the newest."""
    files, checkpoint = estimator._files, Checkpoint(default_strategy(), estimator.model_dir)
    chief, evaluated, metrics = Listener(files, _CHIEF), None, {}
    with Heartbeat(files, _EVALUATOR):
        while True:
            silence, news = chief.silence(), chief.news or {}
            newest = next(reversed(checkpoint.steps()), None)
            # A chief that has stopped early says so. One that does not speak may be about to run the job again.
            has_stopped = (news.get("last_step"), news.get("max_steps")) == (newest, max_steps)
            is_last = newest is not None and (
                newest >= (max_steps or math.inf)
                or (has_stopped and (chief.has_heard or silence > heartbeat_timeout()))
            )
            if newest != evaluated and (is_last or not evaluations.is_throttled()):
                metrics = evaluations.evaluate()
                evaluated = max(newest or 0, metrics["global_step"])
            elif is_last:
                break
            elif silence > startup_timeout():
                raise UnavailableError(
                    f"The evaluator has seen no sign of the chief in {files.url} for {silence:.0f} s. Check that the "
                    "chief is running, and that both have this model_dir, on storage that they share."
                )
            else:
                files.pause()
    files.remove(_EVALUATOR)
    return metrics
