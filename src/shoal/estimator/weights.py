"""A model's weights alone, out of a checkpoint. Large tables stay in its file, and are mapped into memory."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import fsspec
import torch
from torch import nn

from shoal import nest, torch_internals
from shoal.checkpoint import objects
from shoal.checkpoint.checkpoint import Checkpoint
from shoal.checkpoint.reading import Stored
from shoal.checkpoint.tensor_files import FileRows
from shoal.strategies.base import Strategy

MODEL = "model"
"""Its name in a checkpoint."""

_LARGE_TABLE = 1 << 22  # Elements.


@contextmanager
def newest(strategy: Strategy, directory: str | os.PathLike[str], step: int | None = None) -> Iterator[Stored]:
    """The last checkpoint, or that of `step`. Clean-up leaves it alone during the block."""
    with Checkpoint(strategy, directory).reading(step, [MODEL]) as stored:
        if stored is None or MODEL not in stored.manifest["objects"]:
            raise FileNotFoundError(f"{directory} has no checkpoint of a model. Train first, or check the path.")
        yield stored


@contextmanager
def leaving_tables_empty() -> Iterator[None]:
    """A block in which a large sparse embedding gets no memory. `load` gives it the checkpoint's."""

    def without_memory(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def build_on_meta(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(build).bind(*args, **kwargs).arguments
            is_large = given["num_embeddings"] * given["embedding_dim"] > _LARGE_TABLE
            build(**given | ({"device": "meta"} if is_large and given.get("sparse") else {}))

        return build_on_meta

    with ExitStack() as stack:
        for cls in (nn.Embedding, nn.EmbeddingBag):
            stack.callback(setattr, cls, "__init__", cls.__init__)
            cls.__init__ = without_memory(cls.__init__)  # type: ignore[method-assign]
        yield


def load(strategy: Strategy, model: nn.Module, stored: Stored, tables: list[str]) -> None:
    """Gives the model the checkpoint's weights. Those named in `tables` are mapped, and not read."""
    model = torch_internals.uncompiled_module(model)
    current = strategy._state_of(model)
    objects.check_fit({MODEL: objects.outline(model, current)}, stored.manifest["objects"], stored.path)
    state = stored.state(MODEL, current)
    for name in tables:
        owner, _, attribute = name.rpartition(".")
        state[name] = nn.Parameter(_mapped(state[name]), requires_grad=False)  # Copying it to itself does nothing.
        setattr(model.get_submodule(owner), attribute, state[name])
    strategy._load_state(model, state)


def warm_start(strategy: Strategy, model: nn.Module, source: str | os.PathLike[str]) -> None:
    """Loads the weights of another `model_dir`, or of a file that holds a `state_dict`."""
    storage, path = fsspec.url_to_fs(os.fspath(source))
    if not storage.isfile(path):
        with newest(strategy, source) as stored:
            return load(strategy, model, stored, [])
    with ExitStack() as stack:
        is_local = "local" in storage.protocol
        file = path if is_local else stack.enter_context(storage.open(path))
        state = torch.load(file, "cpu", weights_only=True, mmap=is_local)
    return strategy._load_state(torch_internals.uncompiled_module(model), state)


def export(stored: Stored, file: IO[bytes]) -> None:
    """Writes the `state_dict` as `torch.save` does."""
    torch.save(nest.map_leaves(_mapped, stored.state(MODEL)), file)


def _mapped(value: Any) -> Any:
    return value.mapped() if isinstance(value, FileRows) else value
