"""Where code comes from, which decides how it travels.

- Installed code is the same in every process. It travels by name and is not watched.
- The user's own modules are imported by helpers, and then kept current.
- Scripts, notebooks and whatever else a helper cannot or must not import travel by value.
"""

import importlib.machinery
import sys
import sysconfig
import weakref
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}

_scripts = {"__main__"}
_first_named: dict[tuple[str, str], weakref.ref[type]] = {}


def note_running_scripts() -> None:
    """A module that builds a strategy while it is imported is a script: importing it again would rerun it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and name and not is_installed(name):
            _scripts.add(name)
        frame = frame.f_back


def is_installed(module_name: object) -> bool:
    """Whether the module is Python's, Shoal's, a compiled extension or part of an installed package."""
    if not isinstance(module_name, str) or module_name == "__main__":
        return False
    return module_name.partition(".")[0] in sys.modules and _is_installed(module_name)


@cache
def _is_installed(module_name: str) -> bool:
    package_name = module_name.partition(".")[0]
    if package_name == "shoal" or package_name in sys.builtin_module_names:
        return True
    own_file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or ""
    if own_file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return True
    package = sys.modules[package_name]
    place = getattr(package, "__file__", None) or next(iter(getattr(package, "__path__", ())), "")
    return place.startswith(_STANDARD_LIBRARY) or not _PACKAGE_FOLDERS.isdisjoint(Path(place).parts)


def is_importable(module_name: str) -> bool:
    """Whether a helper gets the client's module by importing this name."""
    if is_installed(module_name):
        return True
    parent = module_name.rpartition(".")[0]
    loaded = getattr(sys.modules.get(module_name), "__spec__", None)
    if module_name in _scripts or loaded is None or (parent and not is_importable(parent)):
        return False
    path = getattr(sys.modules[parent], "__path__", []) if parent else None
    found = next(filter(None, (finder.find_spec(module_name, path) for finder in sys.meta_path)), None)
    return found is not None and found.origin == loaded.origin


def module_of(namespace: dict[str, Any]) -> ModuleType | None:
    """The module whose globals these are. Code made by `exec` has none."""
    module = sys.modules.get(namespace.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is namespace else None


def has_installed_globals(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of an installed module."""
    return is_installed(namespace.get("__name__")) and module_of(namespace) is not None


def is_installed_definition(definition: Any) -> bool:
    """Whether an installed module has this very function or class under its own name."""
    if not is_installed(definition.__module__):
        return False
    made_in_c = isinstance(definition, type) and not definition.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE
    return made_in_c or _is_found_by_name(definition)


def is_importable_class(cls: type) -> bool:
    """Whether a helper can take the class from its own import of the module."""
    if is_installed_definition(cls):
        return True
    if not (_is_found_by_name(cls) and is_importable(cls.__module__)):
        return False
    # After a reload two classes have had the name, and a helper's import has made only one.
    return _first_named.setdefault((cls.__module__, cls.__qualname__), weakref.ref(cls))() is cls


def _is_found_by_name(definition: Any) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def is_metric(value: object) -> bool:
    """Whether `value` is a torchmetrics metric. The package is optional, and is not imported for this."""
    package = sys.modules.get("torchmetrics.metric")
    return package is not None and isinstance(value, package.Metric)
