"""Loads the adapter for Keras if the script has imported Keras, and never otherwise."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


@contextmanager
def adapting_keras() -> Iterator[None]:
    """A block in which Keras is adapted, even if it is first imported there."""
    if sys.modules.get("keras") is not None:
        _adapt(sys.modules["keras"])
    sys.meta_path.insert(0, finder := _Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def _adapt(keras: ModuleType) -> None:
    if hasattr(keras, "config") and keras.config.backend() == "torch":
        importlib.import_module("shoal.keras_adapter.loops")


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "keras" or (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _adapt(module)

        loader.exec_module = execute_and_adapt
        return spec
