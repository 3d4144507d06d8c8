"""The public class."""

import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self, final

from shoal.checkpoint import background, objects, preemption, reading, writing
from shoal.checkpoint.agreement import on_chief, together
from shoal.checkpoint.directory import Directory
from shoal.checkpoint.manifest import GRADIENTS, RANDOM, TASKS
from shoal.checkpoint.reading import Stored
from shoal.checkpoint.schedule import Schedule, Verdict, whole_number
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.strategies.base import Strategy
from shoal.values import scope


@final
class Checkpoint(ClientOnly):
    """Saves objects, their gradients and the random state, and restores them under any strategy.

    Every task makes the same calls, outside `strategy.run`. Only the chief needs access to the directory.

    Args:
        strategy: The one that the script trains under.
        directory: A path, or a URL that fsspec knows, such as `s3://bucket/run`.
        keep: How many checkpoints to keep. With None, all are kept.
        every_steps: `maybe_save` saves whenever the step reaches or passes a multiple of this.
        every_seconds: It also saves this long after the last save. With neither given, that is ten minutes.
        objects: Modules, optimizers, distributed datasets and anything else with a `state_dict`; variables and
            tensors; random generators; and dicts, lists and dataclasses of those or of plain data.
    """

    _not_in_a_step = "A Checkpoint is used outside strategy.run. Call it from the loop, between steps."

    def __init__(
        self,
        strategy: Strategy,
        directory: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        **objects: Any,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise TypeError(
                f"Checkpoint takes a strategy first, and got a {type(strategy).__name__}. "
                "Write Checkpoint(strategy, directory, model=model), with shoal.get_strategy() if there is no other."
            )
        self._strategy, self._tasks, self._objects = strategy, strategy._tasks, objects
        self._directory = Directory(directory)
        self._writer = writing.Writer(
            strategy, self._directory, None if keep is None else whole_number("keep", keep, 1)
        )
        self._schedule = Schedule(self._tasks, every_steps, every_seconds)
        self._knows_directory = False
        self._stateful()

    def save(self, step: int) -> None:
        """Copies the state, and writes it in the background. The process does not exit before that is done.

        Raises:
            OSError: This save could not begin, or the one before it has failed. Earlier checkpoints are intact.
        """
        failure = self._save(whole_number("step", step, 0))
        self._raise_on_all(failure)

    def maybe_save(self, step: int) -> bool:
        """Saves if that is due, and says whether it was. Call it after every step.

        From the first call, SIGTERM or SIGUSR1 on any task makes all of them save at one step and exit with 143.
        """
        self._check_is_between_steps()
        step = whole_number("step", step, 0)
        preemption.notice.listen(self)
        verdict = self._schedule.verdict(step)
        if verdict is Verdict.SAVE_AND_EXIT:
            self._save(step)  # An earlier failure has been logged, and this save makes up for it.
            self.wait()
            if self._tasks.rank == 0:
                background.log.warning("Saved step %d in %s, and exiting as asked.", step, self._directory.url)
            preemption.notice.pending, self._strategy._will_resume = None, True
            raise SystemExit(preemption.EXIT_STATUS)
        if verdict is Verdict.SAVE:
            self.save(step)
        return verdict is Verdict.SAVE

    def restore(self, step: int | None = None, *, resume: bool = True) -> int | None:
        """Loads the newest intact checkpoint, or that of `step`. Returns its step, or None if there is none.

        The checkpoint may hold more objects than were given here. If it does not fit them, nothing is changed.

        Args:
            step: One of `steps()`.
            resume: Whether gradients and the random state are restored too. An evaluator passes False.

        Raises:
            FileNotFoundError: There is no checkpoint of `step`.
            RuntimeError: Every checkpoint is damaged.
            ValueError: The checkpoint belongs to another model, or to a newer release of Shoal.
        """
        stateful = self._stateful()
        with self._opened(step, [*stateful, TASKS, *([GRADIENTS, RANDOM] if resume else [])]) as stored:
            if stored is not None:
                self._load(stored, stateful, resume)
        self._knows_directory = self._writer.has_resumed = True
        self._schedule.restart(stored.step if stored else 0)
        return stored.step if stored else None

    def reading(
        self, step: int | None = None, names: Collection[str] | None = None
    ) -> AbstractContextManager[Stored | None]:
        """Opens what `restore` would load, checks the files of `names` or of all objects, and changes nothing.

        No process's clean-up removes it during the block. It has a `step`, a `path`, and `state(name)`.
        """
        return self._opened(step, names)

    def steps(self) -> list[int]:
        """The steps that this task sees in the directory, the newest last. It can be called on one task alone."""
        background.wait(self._directory.url)
        newest_first = dict.fromkeys(folder.step for folder in reversed(self._directory.checkpoints()))
        return list(reversed(newest_first))

    def wait(self) -> None:
        """Returns when the last save is in the storage, and raises its error if it has failed."""
        self._raise_on_all(background.take_failure(self._directory.url))

    def close(self) -> None:
        """Waits, frees the copy of the state, and gives the signals back. Leaving a `with` block does this."""
        try:
            self.wait()
        finally:
            self._writer.release_memory()
            preemption.notice.ignore(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        elif error_type is not SystemExit:  # A repeated signal must not cut the exit short.
            background.wait(self._directory.url)  # The other tasks may be gone, or elsewhere.
            preemption.notice.ignore(self)

    def __repr__(self) -> str:
        return f"Checkpoint({self._directory.url!r}, objects={list(self._objects)})"

    def _check_is_between_steps(self) -> None:
        if scope.current_replica() is not None:
            raise RuntimeError(self._not_in_a_step)

    def _stateful(self) -> dict[str, Any]:
        self._check_is_between_steps()
        return objects.stateful(self._objects)

    def _opened(self, step: int | None, names: Collection[str] | None) -> AbstractContextManager[Stored | None]:
        step = None if step is None else whole_number("step", step, 0)
        return reading.opened_by_all(self._tasks, self._directory, step, names, self._writer.damaged)

    def _save(self, step: int) -> BaseException | None:
        """Returns the error of the save before, which is no reason to do without this one."""
        call = f"checkpoint.save({step})"
        background.wait(self._directory.url)
        parts = writing.collect(self._strategy, self._stateful(), call)
        if not self._knows_directory:
            on_chief(self._tasks, call, lambda: self._check_is_same_job(step, parts))
            self._knows_directory = True
        failure = background.take_failure(self._directory.url)
        self._writer.write(step, parts, call)
        self._schedule.restart(step)
        return failure

    def _check_is_same_job(self, step: int, parts: Mapping[str, writing.Part]) -> None:
        """Saves push older checkpoints out, which must not happen to another model's."""
        with reading.opened(self._directory, None, (), self._writer.damaged) as stored:
            if stored is None:
                return
            held = stored.manifest["objects"]
            ours = {name: part.entry["outline"] for name, part in parts.items() if not name.startswith("@")}
            objects.check_fit({name: ours[name] for name in ours if name in held} or ours, held, stored.path)
            if step < stored.step:
                message = "Saving step %d after %s, which was not restored. To resume a job, call restore() first."
                background.log.warning(message, step, stored.path)

    def _raise_on_all(self, failure: BaseException | None) -> None:
        def raise_it() -> None:
            if failure is not None:
                raise failure

        together(self._tasks, "Writing a checkpoint", raise_it)

    def _load(self, stored: Stored, stateful: dict[str, Any], resume: bool) -> None:
        strategy, call = self._strategy, f"Restoring step {stored.step}"
        states: dict[str, Any] = {}

        def read() -> None:
            current = {name: strategy._state_of(obj) for name, obj in stateful.items()}
            outlines = {name: objects.outline(obj, current[name]) for name, obj in stateful.items()}
            objects.check_fit(outlines, stored.manifest["objects"], stored.path)
            for name, obj in stateful.items():
                states[name] = stored.state(
                    name, current[name], None if objects.is_replicated(obj) else strategy.device
                )
            states[RANDOM] = stored.state(RANDOM) if resume else None
            if TASKS in stored.manifest["objects"] and stored.manifest["tasks"] == self._tasks.size:
                own = stored.state(TASKS, current, strategy.device)[self._tasks.rank]
                states.update({name: own[name] for name in own.keys() & states.keys()})

        def load_the_rest() -> None:
            for name, obj in stateful.items():
                if name in states:
                    strategy._load_state(obj, states.pop(name))
            if resume:
                weights, gradients = objects.named_weights(stateful), stored.state(GRADIENTS)
                strategy._set_gradients(list(weights.values()), [gradients.get(name) for name in weights])
                strategy._set_random_state(states[RANDOM])

        together(self._tasks, call, read)
        with ExitStack() as undo:
            together(self._tasks, call, lambda: objects.load_doubtful(strategy, stateful, states, undo))
            undo.pop_all()
        together(self._tasks, call, load_the_rest)
