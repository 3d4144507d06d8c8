"""The choices that calls take. Each can also be given by its name, in any letter case."""

from enum import StrEnum, auto
from typing import Self


class _Choice(StrEnum):
    @classmethod
    def parse(cls, value: object, argument: str) -> Self:
        """The member that `value` names. `argument` says, for an error, what it was given as."""
        member = cls._value2member_map_.get(value.strip().lower()) if isinstance(value, str) else None
        if not isinstance(member, cls):
            choices = ", ".join(repr(choice.value) for choice in cls)
            raise ValueError(f"{argument} cannot be {value!r}. Use one of {choices}.")
        return member


class ReduceOp(_Choice):
    """How values from several replicas become one."""

    SUM = auto()
    MEAN = auto()


class VariableSynchronization(_Choice):
    """When the replicas' updates to a variable are combined. `AUTO` means `ON_WRITE`."""

    AUTO = auto()
    ON_WRITE = auto()
    ON_READ = auto()


class VariableAggregation(_Choice):
    """How the replicas' updates to a variable are combined."""

    NONE = auto()
    SUM = auto()
    MEAN = auto()
    ONLY_FIRST_REPLICA = auto()
