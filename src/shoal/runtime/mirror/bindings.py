"""The variables that a function reads from outside itself, as objects that can be watched and sent."""

import dis
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn, final

from shoal import nest
from shoal.runtime.mirror import origins


class Missing:
    """Stands for no value. The class itself is used, since it keeps its identity when it is pickled."""


class ClientOnly:
    """A base for objects that mean something only on the client. A helper gets a `Placeholder`."""

    __slots__ = ()
    _not_in_a_step: str


@final
class Placeholder:
    """Stands on a helper for a value that could not be sent, and says so if the step uses it."""

    __slots__ = ("reason", "type_name")

    def __init__(self, reason: str, type_name: str) -> None:
        self.reason, self.type_name = reason, type_name

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (self.reason, self.type_name)

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else TypeError)(self.reason)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(self.reason)

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise TypeError(next(leaf for leaf in nest.leaves((args, kwargs)) if type(leaf) is cls).reason)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = __neg__ = _refuse
    __call__ = __iter__ = __next__ = __getitem__ = __len__ = __bool__ = __enter__ = __exit__ = _refuse


class Binding(ABC):
    """One variable. There is one object for each, however many functions read it."""

    name: str

    @property
    def is_imported(self) -> bool:
        """Whether a helper's own import gives it a value."""
        return False

    @abstractmethod
    def get(self) -> Any:
        """The value, or `Missing`."""

    @abstractmethod
    def set(self, value: Any) -> None:
        """Assigns the variable, or deletes it if `value` is `Missing`."""


_bindings: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


@final
class Global(Binding):
    """A global of a script or of one of the user's modules, or an entry of `sys.modules`."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name

    @staticmethod
    def of(namespace: dict[str, Any], name: str) -> "Global":
        """The one object for this variable."""
        found: Global = _bindings.setdefault((id(namespace), name), Global(namespace, name))
        return found

    @property
    def is_imported(self) -> bool:
        module = origins.module_of(self.namespace)
        return self.namespace is sys.modules or (module is not None and origins.is_importable(module.__name__))

    def get(self) -> Any:
        return self.namespace.get(self.name, Missing)

    def set(self, value: Any) -> None:
        if type(value) is Placeholder and type(self.get()).__name__ == value.type_name:
            return  # Importing the module has given this process a lock or a file of its own.
        if value is not Missing:
            self.namespace[self.name] = value
        elif self.namespace is not sys.modules:
            self.namespace.pop(self.name, None)


@final
class Cell(Binding):
    """A local variable of an enclosing function."""

    def __init__(self, cell: CellType, name: str) -> None:
        self.cell, self.name = cell, name

    @staticmethod
    def of(cell: CellType, name: str) -> "Cell":
        """The one object for this variable."""
        found: Cell = _bindings.setdefault(id(cell), Cell(cell, name))
        return found

    @staticmethod
    def existing(cell: CellType) -> "Cell | None":
        """The object for this variable, if there is one."""
        return _bindings.get(id(cell))

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return Missing

    def set(self, value: Any) -> None:
        if value is not Missing:
            self.cell.cell_contents = value
        else:
            with suppress(ValueError):
                del self.cell.cell_contents


class Names(NamedTuple):
    """The names that a piece of code, with the functions nested in it, uses."""

    variables: tuple[str, ...]
    imports: tuple[str, ...]
    words: frozenset[str]
    """Whatever might name an attribute."""


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Reads the names from the bytecode."""
    variables, imports = [], []
    words = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            variables.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            imports.append(instruction.argval)
    for nested in (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        variables += nested.variables
        imports += nested.imports
        words |= nested.words
    return Names(tuple(dict.fromkeys(variables)), tuple(dict.fromkeys(imports)), frozenset(words))


def cells_of(fn: FunctionType) -> list[Cell]:
    """The variables of the function's closure."""
    return [Cell.of(cell, name) for cell, name in zip(fn.__closure__ or (), fn.__code__.co_freevars, strict=True)]


def globals_of(fn: FunctionType) -> list[Global]:
    """The globals that one of the user's functions reads, and the modules that it imports as it runs."""
    if origins.has_installed_globals(fn.__globals__):
        return []
    names = names_in(fn.__code__)
    package = fn.__globals__.get("__package__")
    relative = [f"{package}.{name}".rstrip(".") for name in names.imports if package]
    if not {"globals", "eval"}.isdisjoint(names.variables):  # It looks globals up by name, as if in a module.
        relative.append(fn.__globals__.get("__name__", ""))
    return [
        *(Global.of(fn.__globals__, name) for name in names.variables),
        *(Global.of(sys.modules, name) for name in (*names.imports, *relative) if not origins.is_installed(name)),
    ]


def submodules_of(fn: FunctionType) -> list[ModuleType]:
    """The submodules that the function reaches as attributes, as in `scipy.linalg.solve`: they need importing."""
    words = names_in(fn.__code__).words

    def below(module: ModuleType) -> Iterator[ModuleType]:
        for word in words:
            if (submodule := sys.modules.get(f"{module.__name__}.{word}")) not in (None, module):
                yield submodule
                yield from below(submodule)

    values = (binding.get() for binding in (*cells_of(fn), *globals_of(fn)))
    packages = [value for value in values if type(value) is ModuleType and origins.is_installed(value.__name__)]
    return [submodule for package in packages for submodule in below(package)]
