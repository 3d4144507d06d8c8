"""What a script has put into installed packages, which a helper's own import would lack.

That is a function of the user's in place of a library's, a global hook on modules, and the entry that a library
makes in a registry when a model is constructed, as transformers does. Looking takes some milliseconds, so it is
done only when a call brings a new model, or when the layers that models use have changed.
"""

import importlib
import sys
from collections.abc import Iterator
from functools import cache
from itertools import chain
from operator import is_not
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, final

import torch

from shoal import torch_internals
from shoal.runtime.mirror import origins
from shoal.runtime.mirror.bindings import Binding, Missing, Placeholder


@final
class Patch(Binding):
    """An entry `key` of an installed module, or of the class or dict that is its attribute `holder`."""

    def __init__(self, module: str, holder: str | None, key: Any, is_function: bool) -> None:
        self.arguments = module, holder, key, is_function
        self.name = ".".join(str(part) for part in (module, holder, key) if part is not None)
        self._holder: Any = importlib.import_module(module)
        if holder is not None:
            self._holder = getattr(self._holder, holder)
        self._key, self._is_function = key, is_function
        self._entries = self._holder if isinstance(self._holder, dict) else vars(self._holder)
        self._original = self._look_up()

    def __reduce__(self) -> tuple[Any, ...]:
        return patch_of, self.arguments

    @property
    def is_imported(self) -> bool:
        return not self._is_function

    def get(self) -> Any:
        """The user's value, or `Missing` once the library's own function is back."""
        value = self._look_up()
        return Missing if self._is_function and not _is_users_function(value) else value

    def set(self, value: Any) -> None:
        value = self._original if value is Missing else value
        if type(value) is Placeholder and not self._is_function:
            return
        if isinstance(self._holder, dict):
            if value is not Missing:
                dict.__setitem__(self._holder, self._key, value)  # A subclass may take other keys than it stores.
        elif value is not Missing:
            setattr(self._holder, self._key, value)
        elif self._key in self._entries:
            delattr(self._holder, self._key)

    def _look_up(self) -> Any:
        get: Any = dict.get if isinstance(self._entries, dict) else MappingProxyType.get
        return get(self._entries, self._key, Missing)


@cache
def patch_of(module: str, holder: str | None, key: Any, is_function: bool) -> Patch:
    """The one object for this entry."""
    return Patch(module, holder, key, is_function)


class PatchFinder:
    """Looks in PyTorch's layers, and in the other packages that the classes of a client's models come from."""

    def __init__(self) -> None:
        self._bases: set[type] = set()
        self._live: list[Any] = [vars(torch.nn.functional).values()]
        self._seen: list[object] = []

    def find(self, new_classes: set[type]) -> list[Patch]:
        """Every patch, if there may be new ones."""
        hooks = torch.nn.modules.module
        found = []
        if any(map(vars(hooks).get, torch_internals.GLOBAL_MODULE_HOOKS)):
            found += [patch_of(hooks.__name__, None, name, False) for name in torch_internals.GLOBAL_MODULE_HOOKS]
        if new_classes or any(map(is_not, chain(*self._live, [None]), self._seen)):
            found += self._search(new_classes)
            self._seen = [*chain(*self._live), None]
        return found

    def _search(self, new_classes: set[type]) -> Iterator[Patch]:
        bases = {base for cls in new_classes for base in cls.__mro__[:-1] if origins.is_installed_definition(base)}
        self._live += [vars(base).values() for base in bases - self._bases]
        self._bases |= bases
        packages = {base.__module__.partition(".")[0] for base in self._bases} - {"torch", "shoal"}
        packages -= sys.stdlib_module_names
        keys = [key for cls in new_classes for key in (cls, str(cls))]
        for name, module in list(sys.modules.items()):
            is_relevant = name == "torch" or name.startswith("torch.nn.") or name.partition(".")[0] in packages
            if is_relevant and type(module) is ModuleType and origins.is_installed(name):
                yield from _patches_in(name, module, self._bases, keys)


def _patches_in(name: str, module: ModuleType, bases: set[type], keys: list[Any]) -> Iterator[Patch]:
    for attribute, value in list(vars(module).items()):
        if _is_users_function(value):
            yield patch_of(name, None, attribute, True)
        elif issubclass(type(value), dict) and not attribute.startswith("__"):
            yield from (patch_of(name, attribute, key, False) for key in keys if dict.__contains__(value, key))
        elif issubclass(type(value), type) and value in bases and value.__module__ == name:
            yield from (
                patch_of(name, attribute, key, True) for key, own in vars(value).items() if _is_users_function(own)
            )


def _is_users_function(value: object) -> bool:
    if type(value) is not FunctionType:
        return False
    module = origins.module_of(value.__globals__)
    is_generated = value.__code__.co_filename == "<string>" and value.__code__.co_name.startswith("__")
    return module is not None and not origins.is_installed(module.__name__) and not is_generated
