"""The public class."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self, final

from shoal.checkpoint.schedule import whole_number
from shoal.cluster.spec import ClusterSpec
from shoal.estimator import standalone, weights
from shoal.estimator.config import RunConfig
from shoal.estimator.coordinator import Strategies
from shoal.estimator.evaluation import Inference, single_examples
from shoal.estimator.hooks import Hook, Metrics
from shoal.estimator.model_dir import ModelDir, file_of
from shoal.estimator.reporting import EvaluationReporter
from shoal.estimator.specs import EstimatorSpec, EvalSpec, InputFn, TrainSpec, call, check_is_function
from shoal.estimator.training import Training
from shoal.strategies.base import Strategy
from shoal.strategies.default import default_strategy
from shoal.values.enums import ReduceOp


@final
class Estimator:
    """Trains, evaluates and exports a model, alone or as any task of a cluster. All of its state is in `model_dir`.

    Args:
        model_fn: Returns an `EstimatorSpec`. It is called in the strategy's scope, and may take `params` and `config`.
        model_dir: A path, or a URL that fsspec knows. The chief and any evaluator must both reach it.
        params: Whatever `model_fn` and the input functions need.
        warm_start_from: Another `model_dir`, or an exported file, for the weights of a job that has no checkpoint yet.
    """

    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: str | os.PathLike[str],
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: str | os.PathLike[str] | None = None,
    ) -> None:
        check_is_function("model_fn", model_fn)
        if not isinstance(config, RunConfig | None):
            raise TypeError(
                f"config is a {type(config).__name__}. Give a shoal.RunConfig, and other values as params=."
            )
        self.model_fn, self.config, self.params = model_fn, config or RunConfig(), {} if params is None else params
        self._files, self._strategies = ModelDir(model_dir), Strategies(self.config)
        self.model_dir = self._files.url
        self.warm_start_from = None if warm_start_from is None else ModelDir(warm_start_from).url

    def train(
        self, input_fn: InputFn, hooks: Sequence[Hook] = (), steps: int | None = None, max_steps: int | None = None
    ) -> Self:
        """Goes on from the last checkpoint: for `steps` more, or until the global step is `max_steps`.

        Raises:
            FloatingPointError: The loss is not finite. That step is not saved.
            SystemExit: SIGTERM has arrived, and the step has been saved.
        """
        if steps is not None and max_steps is not None:
            raise ValueError("steps and max_steps are both set. Keep max_steps, with which a job can be run again.")
        spec = TrainSpec(input_fn, max_steps if steps is None else whole_number("steps", steps, 1), hooks)
        if self.config.remote_cluster is not None:
            self._remotely(partial(_train, spec, steps is not None), with_evaluator=False)
        else:
            with self._strategies.working(self._strategies.for_training()) as strategy:
                Training(self, strategy, spec, None).to_the_end(is_relative=steps is not None)
        return self

    def evaluate(
        self, input_fn: InputFn, steps: int | None = None, *, name: str | None = None, step: int | None = None
    ) -> Metrics:
        """The loss, the metrics and `global_step` of the last checkpoint, or that of `step`, as plain numbers.

        Args:
            steps: The most batches to take. By default it takes all.
            name: Keeps this input's curves apart from others' in TensorBoard.
        """
        spec = EvalSpec(input_fn, steps)
        if name is not None and not re.fullmatch(r"[\w.-]+", str(name)):
            raise ValueError(f"name={name!r} cannot be a folder's. Use letters, digits, '_', '.' and '-'.")
        if self.config.remote_cluster is not None:
            results = self._remotely(partial(_evaluate, spec, name, step), with_evaluator=False)
            return dict(results[self.config._task.trainers[0]])
        strategy = self._strategies.for_evaluation()
        with self._strategies.working(strategy), weights.newest(strategy, self.model_dir, step) as stored:
            metrics = Inference(self, strategy).evaluate(stored, spec.input_fn, spec.steps)
        if self.config.is_chief:
            with closing(EvaluationReporter(self, "eval" if name is None else f"eval_{name}")) as reporter:
                reporter.add(metrics)
        return metrics

    def predict(
        self, input_fn: InputFn, *, yield_single_examples: bool = True, step: int | None = None
    ) -> Iterator[Any]:
        """The last checkpoint's predictions, or those of `step`, in the input's order: by example, or by batch.

        A standalone client computes them itself.
        """
        check_is_function("input_fn", input_fn)
        strategy = self._strategies.for_evaluation() if self.config.remote_cluster is None else default_strategy()
        with weights.newest(strategy, self.model_dir, step) as stored:
            for batch in Inference(self, strategy).predict(stored, input_fn):
                yield from single_examples(batch) if yield_single_examples else [batch]

    def export(self, path: str | os.PathLike[str] | None = None, *, step: int | None = None) -> str | None:
        """Writes the `state_dict` of the last checkpoint, or that of `step`, for `torch.load`.

        Returns the file's path, by default `export/step-N.pt` in `model_dir`. Tasks other than the chief return None.
        """
        if not self.config.is_chief:
            return None
        with weights.newest(default_strategy(), self.model_dir, step) as stored:
            usual = posixpath.join(self.model_dir, file_of("export", stored.step, ".pt"))
            folder, name = posixpath.split(url := usual if path is None else ModelDir(path).url)
            if os.path.isdir(url):
                raise IsADirectoryError(
                    f"{url} is a directory. Name the file, such as {posixpath.join(url, 'model.pt')!r}."
                )
            with ModelDir(folder).writing(name) as file:
                weights.export(stored, file)
        return url

    def close(self) -> None:
        """Closes the strategies that it has built, as the end of the script or of a `with` block does."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._strategies.__exit__(*exception)

    def _build_model(self, strategy: Strategy) -> EstimatorSpec:
        if strategy.loss_reduction is not ReduceOp.MEAN:
            raise ValueError("loss_fn gives a mean, and the strategy has loss_reduction='sum'. Leave that option out.")
        with strategy.scope():
            spec = call(self.model_fn, params=self.params, config=self.config)
        if not isinstance(spec, EstimatorSpec):
            raise TypeError(f"model_fn returned a {type(spec).__name__}. Return a shoal.EstimatorSpec.")
        return spec

    def _remotely(self, work: Callable[["Estimator"], Any], *, with_evaluator: bool) -> dict[str, Any]:
        """Has each task of the remote cluster do `work` with an Estimator like this one."""
        jobs = {
            job: at for job, at in self.config.cluster_spec.as_dict().items() if with_evaluator or job != "evaluator"
        }
        arguments = self.model_fn, self.model_dir, self.config, self.params, self.warm_start_from
        return standalone.drive(ClusterSpec(jobs), partial(_work_as_task, work, *arguments))


def _work_as_task(
    work: Callable[[Estimator], Any], model_fn: Any, model_dir: str, config: RunConfig, *rest: Any
) -> Any:
    with Estimator(model_fn, model_dir, dataclasses.replace(config, remote_cluster=None), *rest) as estimator:
        return work(estimator)


def _train(spec: TrainSpec, is_relative: bool, estimator: Estimator) -> None:
    hooks = spec.hooks if estimator.config.is_chief else [Hook()]
    estimator.train(spec.input_fn, hooks, **{"steps" if is_relative else "max_steps": spec.max_steps})


def _evaluate(spec: EvalSpec, name: str | None, step: int | None, estimator: Estimator) -> Metrics | None:
    if estimator.config.num_ps_replicas and not estimator.config.is_chief:
        return None
    return estimator.evaluate(spec.input_fn, spec.steps, name=name, step=step)
