"""How and where an Estimator runs."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, final

import torch

from shoal.checkpoint.schedule import whole_number
from shoal.cluster.discovery import find_resolver
from shoal.cluster.spec import ClusterSpec
from shoal.cluster.task import Task
from shoal.strategies.base import Strategy
from shoal.strategies.factory import recipe_for

StrategyChoice = Strategy | str | Callable[[], Strategy] | None
"""A strategy, its name, a function that builds it, or None for the one that suits the cluster."""

_SPANNING = "multi_worker_mirrored", "mesh"
_PRECISIONS = {"bfloat16": torch.bfloat16, "bf16": torch.bfloat16, "float16": torch.float16, "fp16": torch.float16}


@final
@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """An Estimator's settings, and this task's place in the cluster, which is read when it is built.

    Attributes:
        train_distribute: By default `parameter_server` in a cluster with `ps` tasks, `multi_worker_mirrored` in one
            with several workers, and otherwise `one_device`.
        eval_distribute: By default the training strategy. Evaluators and jobs with `ps` tasks use one device.
        remote_cluster: The addresses of tasks that run `shoal serve`. This process then drives them as a client.
        save_checkpoints_steps: Or `save_checkpoints_secs`. With neither, there is a checkpoint every ten minutes.
        keep_checkpoint_max: With None, all are kept.
        clip_grad_norm: The largest norm of all gradients together.
        accumulate_batches: How many batches make one step.
        mixed_precision: `bfloat16`, or `float16`, for which the loss is scaled.
        save_summary_steps: How many steps make one point in TensorBoard.
        tensorboard: Whether event files are written. By default they are if TensorBoard is installed.
    """

    train_distribute: StrategyChoice = None
    eval_distribute: StrategyChoice = None
    remote_cluster: ClusterSpec | Mapping[str, Any] | None = None
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = None
    keep_checkpoint_max: int | None = 5
    clip_grad_norm: float | None = None
    accumulate_batches: int = 1
    mixed_precision: torch.dtype | str | None = None
    save_summary_steps: int = 100
    tensorboard: bool | None = None
    _task: Task = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("train_distribute", "eval_distribute"):
            check_choice(name, getattr(self, name), is_remote=self.remote_cluster is not None)
        if self.save_checkpoints_steps is not None and self.save_checkpoints_secs is not None:
            raise ValueError("save_checkpoints_steps and save_checkpoints_secs are both set. Keep one.")
        optional = [name for name in ("save_checkpoints_steps", "keep_checkpoint_max") if vars(self)[name] is not None]
        for name in (*optional, "accumulate_batches", "save_summary_steps"):
            vars(self)[name] = whole_number(name, vars(self)[name], 1)
        for name in ("save_checkpoints_secs", "clip_grad_norm"):
            if (value := vars(self)[name]) is not None and not (
                isinstance(value, numbers.Real) and 0 < float(value) < math.inf
            ):
                raise ValueError(f"{name}={value!r} is not a positive number. Give one, or leave it out.")
        if (precision := self.mixed_precision) is not None:
            if (dtype := _PRECISIONS.get(str(precision).strip().lower().removeprefix("torch."))) is None:
                raise ValueError(f"mixed_precision cannot be {precision!r}. Use 'bfloat16', 'float16' or None.")
            vars(self)["mixed_precision"] = dtype
        vars(self)["_task"] = self._find_task()
        if self.num_ps_replicas and not self._task.cluster.num_tasks("evaluator") and self.eval_distribute in _SPANNING:
            raise ValueError(
                f"eval_distribute={self.eval_distribute!r} needs every worker, and with 'ps' tasks the workers only "
                "serve. Leave it out, or add an evaluator to the cluster."
            )

    @property
    def cluster_spec(self) -> ClusterSpec:
        """It is empty in a local run and on an evaluator."""
        return ClusterSpec({}) if self.task_type == "evaluator" else self._task.cluster

    @property
    def task_type(self) -> str | None:
        """`chief`, `worker`, `ps` or `evaluator`. None in a local run and on a standalone client."""
        return self._task.type

    @property
    def task_id(self) -> int:
        return self._task.index

    @property
    def is_chief(self) -> bool:
        """True of the first trainer, of an evaluator, and of a process that has no role."""
        return self._task.is_chief

    @property
    def num_worker_replicas(self) -> int:
        """The number of `worker` and `chief` tasks. An evaluator has none."""
        return self._task.num_workers

    @property
    def num_ps_replicas(self) -> int:
        return self._task.num_ps

    @property
    def global_id_in_cluster(self) -> int | None:
        """This task's number among the trainers and then the servers. An evaluator has none."""
        return self._task.global_id

    def _find_task(self) -> Task:
        task = (getattr(self.train_distribute, "cluster_resolver", None) or find_resolver()).task()
        if self.remote_cluster is None:
            return task
        if task.cluster:
            raise ValueError(
                f"remote_cluster is set, and this process is already {task.name} of {task.cluster.as_dict()}. "
                "Leave remote_cluster out, or start the client without TF_CONFIG or a launcher."
            )
        if not (client := Task(ClusterSpec(self.remote_cluster))).cluster or not client.num_workers:
            raise ValueError(f"remote_cluster={self.remote_cluster!r} has no task that trains. Add a 'worker' job.")
        return client


def check_choice(name: str, choice: object, *, is_remote: bool) -> None:
    if isinstance(choice, str):
        recipe_for(choice, None, None, 1)
    elif isinstance(choice, Strategy):
        if is_remote:
            raise ValueError(
                f"{name} is a strategy of this process, and the remote tasks have to build their own. Give its name, "
                f"or a function that builds it: {name}=lambda: shoal.{type(choice).__name__}(...)."
            )
    elif not (choice is None or callable(choice)):
        raise TypeError(f"{name}={choice!r} is not a strategy. Give one, its name, or a function that builds it.")
