"""Looking up a name that a person typed."""

import difflib
from collections.abc import Collection, Mapping
from typing import TypeVar

Value = TypeVar("Value")


def look_up(name: str, table: Mapping[str, Value], kind: str) -> Value:
    """The entry for `name`, whatever its letter case and the spaces around it."""
    if name in table:
        return table[name]
    if (key := str(name).strip().lower()) in table:
        return table[key]
    raise ValueError(f"There is no {kind} named {name!r}. {advice(key, table)}")


def advice(name: str, known: Collection[str]) -> str:
    """The near matches, or else every choice."""
    near = [one for one in known if name in one] or difflib.get_close_matches(name, known, n=5)
    return f"Did you mean {' or '.join(map(repr, near))}?" if near else f"Choose from {', '.join(known)}."
