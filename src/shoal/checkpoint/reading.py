"""Finding the newest checkpoint that is intact, and giving every task the same one."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import IO, Any, final

import torch

from shoal import plain_data
from shoal.checkpoint import background, manifest
from shoal.checkpoint.agreement import on_chief, together
from shoal.checkpoint.directory import Directory, Folder
from shoal.checkpoint.manifest import Damage, Manifest
from shoal.checkpoint.tensor_files import PIECE, open_tensors
from shoal.collectives.tasks import Tasks
from shoal.runtime.memory import tensor_bytes


@final
class Stored:
    """An open checkpoint. Its files have been checked, and are local: those from elsewhere are temporary copies."""

    def __init__(self, directory: Directory, folder: Folder, contents: Manifest) -> None:
        self._directory, self.folder, self.manifest = directory, folder, contents
        self.step, self.path = contents["step"], directory.url_of(folder)
        self._files: dict[str, IO[bytes]] = {}

    def state(self, name: str, like: Any = None, device: torch.device | None = None) -> Any:
        """An object's `state_dict`. Large tensors are `Rows`, which can be read while the checkpoint is open.

        Args:
            name: The object's.
            like: A nest from which named tuples, dataclasses and enums get their classes.
            device: Where to put the tensors that were saved from an accelerator. By default they are on the CPU.
        """
        entry = self.manifest["objects"][name]
        tensors = open_tensors(self._files[name]) if entry["file"] else {}
        for key, strides in entry["strides"].items():  # A fused optimizer needs its state laid out like the weight.
            values = plain_data.whole(tensors[key])
            tensors[key] = values.new_empty_strided(values.shape, strides).copy_(values)
        for key in entry["on_accelerator"] if device is not None and device.type != "cpu" else ():
            tensors[key] = plain_data.whole(tensors[key]).to(device)
        return plain_data.decode(entry["state"], tensors, like)

    def close(self) -> None:
        """Closes the files."""
        while self._files:
            self._files.popitem()[1].close()

    def _lacks(self, names: Collection[str] | None) -> list[str]:
        wanted = (item for item in self.manifest["objects"].items() if names is None or item[0] in names)
        return [name for name, entry in wanted if entry["file"] and name not in self._files]

    def _open(self, name: str) -> None:
        source = self._directory.open(self.folder, manifest.file_of(name))
        pieces = iter(partial(source.read, PIECE), b"")
        if self._directory.is_local:
            self._adopt(name, source, pieces)
        else:
            with source:
                self._copy(name, pieces)

    def _copy(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        def copied() -> Iterator[bytes | memoryview]:
            for piece in pieces:
                file.write(piece)
                yield piece
            file.flush()

        file = tempfile.TemporaryFile()  # noqa: SIM115  # It has no name, so a killed job leaves nothing.
        self._adopt(name, file, copied())

    def _adopt(self, name: str, file: IO[bytes], pieces: Iterable[bytes | memoryview]) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(file.close)
            found, expected = manifest.fingerprint(pieces), self.manifest["objects"][name]["file"]
            assert expected is not None
            if found["size"] != expected["size"]:
                raise Damage(f"{manifest.file_of(name)} has {found['size']} bytes instead of {expected['size']}")
            if found != expected:
                raise Damage(f"{manifest.file_of(name)} does not match its checksum")
            on_failure.pop_all()
        self._files[name] = file


@contextmanager
def opened(
    directory: Directory, step: int | None, names: Collection[str] | None, damaged: set[Folder]
) -> Iterator[Stored | None]:
    """The newest intact checkpoint, or that of `step`, with the files of `names`. None if there has never been one.

    Clean-up leaves it alone during the block. Those that are passed over are logged, and added to `damaged`.
    """
    background.wait(directory.url)
    faults: dict[Folder, str] = {}
    # The list is made afresh each time: a checkpoint that has just been cleaned up has a successor.
    while folders := [f for f in directory.checkpoints() if f not in faults and step in (None, f.step)]:
        with directory.lease(folder := folders[-1]) as is_there, ExitStack() as stack:
            if not is_there:
                continue
            try:
                with directory.open(folder, manifest.FILE) as file:
                    contents = manifest.loads(file.read(), directory.url_of(folder))
                stored = stack.enter_context(closing(Stored(directory, folder, contents)))
                for name in stored._lacks(names):
                    stored._open(name)
            except Damage as damage:
                if folder in directory.checkpoints():  # A reader that cannot write has no lease.
                    faults[folder] = f"{directory.url_of(folder)} is damaged: {damage}."
                    damaged.add(folder)
                continue
            for fault in faults.values():
                background.log.warning("%s Using step %d instead.", fault, stored.step)
            yield stored
            return
    if faults:
        fix = "Restore another step" if step is not None else "To start afresh, move them away or use another directory"
        raise RuntimeError("\n".join(["No checkpoint can be restored.", *faults.values(), f"{fix}."]))
    if step is not None:
        steps = [folder.step for folder in directory.checkpoints()]
        raise FileNotFoundError(f"{directory.url} has no checkpoint of step {step}. Its steps are {steps}.")
    yield None


@contextmanager
def opened_by_all(
    tasks: Tasks, directory: Directory, step: int | None, names: Collection[str] | None, damaged: set[Folder]
) -> Iterator[Stored | None]:
    """Like `opened`. The chief chooses, and sends each file that some task cannot read for itself."""
    call = f"checkpoint.restore({'' if step is None else step})"
    stored: Stored | None = None

    def look() -> Folder | None:
        with suppress(OSError):
            return max(directory.checkpoints(), default=None) if tasks.rank else None
        return None

    def choose() -> tuple[Folder, Manifest] | None:
        nonlocal stored
        background.wait(directory.url)
        _check_chief_has_newest(directory, seen)
        stored = stack.enter_context(opened(directory, step, names, damaged))
        return stored and (stored.folder, stored.manifest)

    with ExitStack() as stack:
        seen = together(tasks, call, look)
        if (choice := on_chief(tasks, call, choose)) is not None and tasks.size > 1:
            stored = stored or stack.enter_context(closing(Stored(directory, Folder(*choice[0]), choice[1])))
            for name in stored._lacks(names):
                with suppress(Damage, OSError):
                    stored._open(name)
            lacking = tasks.exchange(call, stored._lacks(names))
            for name in sorted(set().union(*lacking)):
                together(tasks, call, partial(_relay, tasks, call, stored, name))
        yield stored


def _check_chief_has_newest(directory: Directory, seen: list[Any]) -> None:
    ours = directory.checkpoints() if any(seen) else []
    for rank, theirs in enumerate(seen):
        if theirs and not (ours and ours[-1] >= Folder(*theirs)):
            raise RuntimeError(
                f"Task {rank} has the checkpoint {Folder(*theirs).name}, which is newer than any that the chief has in "
                f"{directory.url}. Copy it there, or remove it if it is another job's, or use a shared directory."
            )


def _relay(tasks: Tasks, call: str, stored: Stored, name: str) -> None:
    def pieces() -> Iterator[memoryview]:
        while (piece := on_chief(tasks, call, read)) is not None:
            yield tensor_bytes(piece)

    def read() -> torch.Tensor | None:
        data = bytearray(stored._files[name].read(PIECE))
        return torch.frombuffer(data, dtype=torch.uint8) if data else None

    if tasks.rank == 0:
        stored._files[name].seek(0)
    arriving = pieces()
    try:
        if name not in stored._files:
            stored._copy(name, arriving)
    finally:
        for _ in arriving:  # A task that has the file, or no room for it, still takes part.
            pass
