"""The base of Shoal's enums."""

from enum import StrEnum
from typing import Self


class Choice(StrEnum):
    """A member can also be given by its name, in any letter case."""

    @classmethod
    def parse(cls, value: object, argument: str) -> Self:
        """The member that `value` names. `argument` says, for an error, what it was given as."""
        member = cls._value2member_map_.get(value.strip().lower()) if isinstance(value, str) else None
        if not isinstance(member, cls):
            choices = ", ".join(repr(choice.value) for choice in cls)
            raise ValueError(f"{argument} cannot be {value!r}. Use one of {choices}.")
        return member
