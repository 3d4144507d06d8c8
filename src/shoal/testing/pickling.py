"""Pickling a test's function for a task, and its result for the test."""

import io
import marshal
import sys
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any, final

import cloudpickle

from shoal.runtime.mirror import origins


def pickled(value: object) -> bytes:
    """What a task can import goes by name, and all other code by value."""
    with ExitStack() as afterwards:
        _Pickler(file := io.BytesIO(), afterwards).dump(value)
    return file.getvalue()


@final
class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, afterwards: ExitStack) -> None:
        super().__init__(file)
        self._afterwards = afterwards
        self._decided: set[str] = cloudpickle.list_registry_pickle_by_value()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, FunctionType | type) and (name := obj.__module__) not in self._decided:
            self._decided.add(name)
            if name in sys.modules and not origins.is_importable(name):  # As under --import-mode=importlib.
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._afterwards.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return super().reducer_override(obj)
