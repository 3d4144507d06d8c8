"""Nodes for functions, classes, modules of code, and the variables that they read."""

import sys
from collections.abc import Iterable
from enum import Enum
from functools import cached_property
from operator import is_not
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, final

from shoal.runtime.mirror import origins
from shoal.runtime.mirror.bindings import Global, Missing, Placeholder, cells_of, globals_of, names_in
from shoal.runtime.mirror.nodes import CLASS, CONTENT, InstanceNode, KeyedNode, Node

VARIABLES, BASES = "<variables>", "<bases>"
_DEFINITION = ("__code__", "__defaults__", "__kwdefaults__")
_CONSTANTS = (bool, int, float, str, type(None), tuple, list, dict, set, frozenset)
_METHODS = (FunctionType, staticmethod, classmethod, property, cached_property)


@final
class CodeNode(Node):
    """A code object. It never changes, but it must stay one object: compiled graphs are cached on it."""

    resident = is_code = True

    def keys(self) -> Iterable[Any]:
        return ()

    def is_stale(self) -> bool:
        return self.is_new

    def take_snapshot(self) -> list[Any]:
        return []

    def read(self, key: Any) -> Any:
        raise KeyError(key)

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        raise KeyError(key)


@final
class FunctionNode(InstanceNode):
    """A function that travels by value."""

    is_code = True
    _definition: tuple[Any, ...] = (Missing,) * len(_DEFINITION)

    @property
    def is_installed(self) -> bool:
        """Whether a library made it, as a closure or a decorator's wrapper."""
        return origins.has_installed_globals(self.get().__globals__)

    def keys(self) -> Iterable[Any]:
        return [*_DEFINITION, VARIABLES, *self.live]

    def is_stale(self) -> bool:
        fn = self.get()
        code, defaults, keyword_defaults = self._definition
        return (
            fn.__code__ is not code
            or fn.__defaults__ is not defaults
            or fn.__kwdefaults__ is not keyword_defaults
            or fn.__dict__ is not self.live
            or (bool(self.live or self.seen) and super().is_stale())
        )

    def take_snapshot(self) -> list[Any]:
        before, self._definition = self._definition, tuple(getattr(self.get(), name) for name in _DEFINITION)
        changed = [
            name for name, differs in zip(_DEFINITION, map(is_not, before, self._definition), strict=True) if differs
        ]
        if "__code__" in changed:
            changed.append(VARIABLES)
        return changed + [key for key in super().take_snapshot() if key != CLASS]

    def read(self, key: Any) -> Any:
        if key == VARIABLES:
            return (*cells_of(self.get()), *globals_of(self.get()))
        return getattr(self.get(), key) if key in _DEFINITION else super().read(key)

    def release(self) -> None:
        super().release()
        self._definition = FunctionNode._definition

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        if key in _DEFINITION:
            setattr(target, key, value)
        elif key != VARIABLES:  # Unpickling the variables has assigned them.
            super().write(target, key, value)


@final
class BindingNode(Node):
    """A global or a closure's variable."""

    is_code = True
    seen: Any = Missing
    substitute: Placeholder | None = None
    """What helpers get in place of a value that cannot be sent."""

    @property
    def is_import(self) -> bool:
        """Whether the variable is an entry of `sys.modules`."""
        return getattr(self.get(), "namespace", None) is sys.modules

    def keys(self) -> Iterable[Any]:
        return [CONTENT]

    def is_stale(self) -> bool:
        return self.get().get() is not self.seen or self.is_new

    def take_snapshot(self) -> list[Any]:
        changed = self.is_stale()
        if changed:
            self.seen, self.substitute = self.get().get(), None
        return [CONTENT] if changed else []

    def forget(self) -> None:
        """Drops a value that the variable no longer holds, without looking into the new one."""
        self.release()
        self.seen, self.substitute = Missing, None

    def read(self, key: Any) -> Any:
        return self.seen if self.substitute is None else self.substitute

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        target.set(value)


@final
class ClassNode(KeyedNode):
    """One of the user's classes, or one that a library made on the fly."""

    is_code = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.left_out: set[str] = set()
        """Attributes that cannot be sent, and that a helper has from its own import of the class."""

    @property
    def needs_filling(self) -> bool:
        return origins.is_importable_class(self.get())

    def keys(self) -> Iterable[Any]:
        return [BASES, *self._travelling(self.live)]

    def take_snapshot(self) -> list[Any]:
        changed = self._travelling(self._copy_items(vars(self.get())))
        return [BASES, *changed] if self.is_new else changed

    def read(self, key: Any) -> Any:
        return self.get().__bases__ if key == BASES else super().read(key)

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        if value is not Missing and key != BASES:
            type.__setattr__(target, key, value)
        elif key in vars(target):
            type.__delattr__(target, key)

    def _travelling(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key not in self.left_out and self._is_written_by_user(key)]

    def _is_written_by_user(self, key: str) -> bool:
        """False for the bookkeeping of Python, `abc` and `enum`, which each process does for itself."""
        value = self.live.get(key, Missing)
        if value is Missing or isinstance(value, _METHODS):
            return True
        is_field = isinstance(value, GetSetDescriptorType | MemberDescriptorType)
        return not (is_field or key.startswith(("__", "_abc_")) or issubclass(self.get(), Enum))


@final
class CodeModuleNode(Node):
    """One of the user's modules, used as an object: `config.RATE`.

    Its slots are its plain data, and those other globals whose names occur in any code that has been sent.
    """

    is_code = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._variables: dict[str, Global] = {}
        self._added: list[str] = []
        self._considered = (0, 0)

    @property
    def needs_filling(self) -> bool:
        return True

    def offer(self, words: set[str]) -> bool:
        """Adds the slots that `words` may mean, and says whether there were any."""
        namespace = vars(self.get())
        if self._considered != (len(words), len(namespace)):
            self._considered = len(words), len(namespace)
            for name, value in list(namespace.items()):
                is_wanted = name in words or (type(value) in _CONSTANTS and not name.startswith("_"))
                if is_wanted and not name.startswith("__"):
                    self.add(Global.of(namespace, name))
        return bool(self._added)

    def add(self, variable: Global) -> None:
        """Adds one slot."""
        if variable.name not in self._variables:
            self._variables[variable.name] = variable
            self._added.append(variable.name)

    def keys(self) -> Iterable[Any]:
        return self._variables.keys()

    def is_stale(self) -> bool:
        return self.is_new or bool(self._added)

    def take_snapshot(self) -> list[Any]:
        added, self._added = self._added, []
        return added

    def read(self, key: Any) -> Any:
        return self._variables[key]

    def apply(self, key: Any, value: Any) -> None:
        self.add(value)

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        """Unpickling the variable has assigned it."""


def words_of(node: Node) -> frozenset[str]:
    """The names with which a function could reach into a module."""
    return names_in(node.get().__code__).words if isinstance(node, FunctionNode) else frozenset()
