"""Looking up a name that a person typed."""

import difflib
from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")


def look_up(name: str, table: Mapping[str, Value], kind: str) -> Value:
    """The entry for `name`, whatever its letter case and the spaces around it."""
    if name in table:
        return table[name]
    if (key := str(name).strip().lower()) in table:
        return table[key]
    near = difflib.get_close_matches(key, table, n=5) or [known for known in table if key in known]
    advice = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"Choose from {', '.join(table)}."
    raise ValueError(f"There is no {kind} named {name!r}. {advice}")
