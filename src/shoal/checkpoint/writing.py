"""Taking the state of every object, and turning it into a checkpoint."""

import json
import mmap
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, final

import torch

from shoal import plain_data
from shoal.checkpoint import background, manifest, objects
from shoal.checkpoint.agreement import on_chief, together
from shoal.checkpoint.directory import Directory, Folder
from shoal.checkpoint.manifest import GRADIENTS, RANDOM, TASKS, Entry, Manifest, Outline
from shoal.checkpoint.tensor_files import Layout
from shoal.runtime.memory import is_dense, is_ordinary
from shoal.strategies.base import Strategy

Pieces = Iterable[bytes | memoryview]


class Part(NamedTuple):
    """One object's state, which still refers to the live tensors."""

    state: Any
    entry: Entry
    layout: Layout | None
    is_streamed: bool
    """It has `Rows`, so it is too large to be copied."""

    @staticmethod
    def of(name: str, state: Any, outline: Outline | None = None) -> "Part":
        """Raises `TypeError` for a state that cannot be stored."""
        try:
            tree, tensors = plain_data.encode(state)
            whole = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
            for key, tensor in whole.items():
                _check_has_values(key, tensor)
        except TypeError as error:
            raise TypeError(f"`{name}` cannot be saved. {error}") from None
        entry: Entry = {
            "outline": outline or {"kind": "object", "shapes": {}},
            "state": tree,
            "strides": {key: list(t.stride()) for key, t in whole.items() if is_dense(t) and not t.is_contiguous()},
            "on_accelerator": [key for key, tensor in whole.items() if not tensor.is_cpu],
            "file": None,
        }
        return Part(state, entry, Layout(tensors) if tensors else None, len(whole) < len(tensors))

    def digest(self) -> str:
        """Alike on tasks whose states are."""
        tree = json.dumps(self.entry["state"]).encode()
        return manifest.fingerprint([tree, *(self.layout.stream() if self.layout else ())])["xxh3_64"]


def collect(strategy: Strategy, stateful: Mapping[str, Any], call: str) -> dict[str, Part]:
    """Everything that a checkpoint holds. Every task calls this."""
    tasks, weights, parts = strategy._tasks, objects.named_weights(stateful), {}

    def take() -> dict[str, str]:
        states = {name: strategy._state_of(obj) for name, obj in stateful.items()}
        parts[RANDOM] = Part.of(RANDOM, strategy._random_state())
        for name, state in states.items():
            parts[name] = Part.of(name, state, objects.outline(stateful[name], state))
        private = [name for name in parts if tasks.size > 1 and not objects.is_replicated(stateful.get(name))]
        return {name: parts[name].digest() for name in private if not parts[name].is_streamed}

    digests = together(tasks, call, take)
    if any(theirs != digests[0] for theirs in digests):
        own = {
            name: parts[name].state for name, digest in digests[tasks.rank].items() if digest != digests[0].get(name)
        }
        parts[TASKS] = Part.of(TASKS, tasks.exchange(call, own))
    gradients = zip(weights, strategy._gradients_of(list(weights.values())), strict=True)
    parts[GRADIENTS] = Part.of(GRADIENTS, {name: gradient for name, gradient in gradients if gradient is not None})
    return parts


@final
class Writer:
    """Only the chief writes, so the others need no access to the directory."""

    def __init__(self, strategy: Strategy, directory: Directory, keep: int | None) -> None:
        self._tasks, self._directory, self._keep = strategy._tasks, directory, keep
        self._memory: dict[str, torch.Tensor] = {}
        """Where each object is copied to. It is kept, since page faults take several times as long as the copy."""
        self.damaged: set[Folder] = set()
        """The checkpoints that do not count towards `keep`."""
        self.has_resumed = False
        """Until then, checkpoints of later steps may be all that is left of a job that was not meant to be dropped."""

    def write(self, step: int, parts: Mapping[str, Part], call: str) -> None:
        """Returns once the objects may change again. Every task calls this, when no write is under way."""
        folder = Folder(*on_chief(self._tasks, call, lambda: self._directory.begin(step)))
        streams = {name: part.layout.stream() for name, part in parts.items() if part.layout and part.is_streamed}
        contents: Manifest = {"step": step, "tasks": self._tasks.size, "objects": {n: parts[n].entry for n in parts}}

        def start() -> None:
            failure = None
            try:
                if self._tasks.rank == 0:
                    self._write_files(folder, contents, streams)
                    finish = partial(self._finish, folder, contents, self._snapshots(parts))
                    background.start(self._directory.url, step, finish)
            except OSError as error:
                failure = error
            for stream in streams.values():  # Reading rows takes every task, even when the chief has no use for them.
                deque(stream, maxlen=0)
            if failure is not None:
                failure.add_note(f"Step {step} was not saved in {self._directory.url}. Earlier checkpoints are intact.")
                self._abandon(folder)
                raise failure

        together(self._tasks, call, start)

    def release_memory(self) -> None:
        """A write that is under way keeps what it needs."""
        self._memory.clear()

    def _snapshots(self, parts: Mapping[str, Part]) -> dict[str, Pieces]:
        snapshots: dict[str, Pieces] = {}
        for name, part in parts.items():
            if (layout := part.layout) and not part.is_streamed:
                if name not in self._memory or len(self._memory[name]) < layout.size:
                    # A shared mapping, which a forked DataLoader worker does not cause to be duplicated.
                    self._memory[name] = torch.frombuffer(mmap.mmap(-1, layout.size + 1), dtype=torch.uint8)
                snapshots[name] = layout.snapshot(self._memory[name][: layout.size])
        return snapshots

    def _write_files(self, folder: Folder, contents: Manifest, files: Mapping[str, Pieces]) -> None:
        for name, pieces in files.items():
            contents["objects"][name]["file"] = self._directory.write(folder, manifest.file_of(name), pieces)

    def _finish(self, folder: Folder, contents: Manifest, files: dict[str, Pieces]) -> None:
        try:
            self._write_files(folder, contents, files)
            self._directory.write(folder, manifest.FILE, [manifest.dumps(contents)])
        except Exception:
            self._abandon(folder)
            raise
        finally:
            files.clear()
        self._directory.commit(folder)
        try:
            self._directory.clean_up(folder, self._keep, self.damaged, spares_later_steps=not self.has_resumed)
        except OSError as error:
            background.log.warning("Old checkpoints in %s could not be removed: %s", self._directory.url, error)

    def _abandon(self, folder: Folder) -> None:
        """Gives the space back. What cannot be removed now is left to the next save."""
        with suppress(OSError):
            self._directory.remove(folder)


def _check_has_values(key: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise TypeError(f"`{key}` has no values yet. Initialise it first: a lazy module needs one forward pass.")
    if not (is_ordinary(tensor) or tensor.is_conj() or tensor.is_neg()):
        raise TypeError(
            f"`{key}` is a {type(tensor).__name__} of {tensor.dtype} with the layout {tensor.layout}, and only dense "
            "and sparse COO tensors that are not quantized can be stored. Convert it in the object's state_dict."
        )
