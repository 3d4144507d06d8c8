"""Writes `api.md` from the docstrings. `make docs` runs it, and a test checks that the page is current."""

import enum
import inspect
import re
from pathlib import Path

import shoal
from shoal.testing import public as testing

PAGE = Path(__file__).with_name("api.md")
AREAS = {
    "Strategies": ("strategies",),
    "Values and steps": ("values", "training", "data", "errors"),
    "Reduction": ("collectives",),
    "Clusters": ("cluster", "remote"),
    "Checkpoints": ("checkpoint",),
    "Parameter servers": ("parameter_server",),
    "Estimator": ("estimator",),
    "shoal.testing": ("testing",),
}
BETWEEN_MODULES = {
    "ClusterSpec": {"address"},
    "Combination": {"key", "skip_if_unavailable"},
    "ReplicaContext": {"weighted_sum"},
    "Server": {"serve_one_job", "services", "is_next"},
    "SyncOnReadVariable": {"copies", "set_copies", "end_step", "undo_step"},
    "Variable": {"components", "join"},
}
"""Methods that only Shoal's own modules call."""
MADE_BY_SHOAL = {"MirroredVariable", "RemoteValue", "ReplicaContext", "Strategy", "SyncOnReadVariable"}


def signature(obj):
    """The parameters without their annotations, unless users never call it."""
    if isinstance(obj, property) or obj.__name__ in MADE_BY_SHOAL:
        return ""
    if inspect.isclass(obj) and issubclass(obj, enum.Enum | BaseException):
        return ""
    parameters = inspect.signature(obj.__new__ if obj is shoal.Variable else obj).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return str(inspect.Signature(shown))


def prose(obj):
    """The docstring as Markdown: the entries under `Args:` and `Raises:` become lists."""
    text = inspect.cleandoc(obj.__doc__)
    text = re.sub(r"^    ([\w.]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = text.replace("Returns:\n    ", "Returns: ")
    return re.sub(r"^(Args|Raises|Attributes):$", r"\1:\n", text, flags=re.MULTILINE).replace("\n        ", "\n  ")


def entry(name, obj):
    yield f"### `{name}{signature(obj)}`"
    yield prose(obj)
    if not inspect.isclass(obj):
        return
    if issubclass(obj, enum.Enum):
        yield "One of " + ", ".join(f"`{member.name}`" for member in obj) + "."
    for member, value in vars(obj).items():
        is_shown = not member.startswith("_") and member not in BETWEEN_MODULES.get(name, ())
        if is_shown and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            yield f"#### `{name}.{member}{signature(value)}`"
            yield prose(value)


def page():
    names = {name: getattr(module, name) for module in (shoal, testing) for name in module.__all__}
    definitions = {name: obj for name, obj in names.items() if inspect.isclass(obj) or inspect.isfunction(obj)}
    parts = [
        "# API reference",
        "`make docs` writes this page from the docstrings.",
    ]
    for area, packages in AREAS.items():
        parts.append(f"## {area}")
        for name, obj in definitions.items():
            if obj.__module__.split(".")[1] in packages:
                parts += entry(name, obj)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
