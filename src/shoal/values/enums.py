"""The choices that calls take. Each can also be given by its name, in any letter case."""

from enum import auto

from shoal.choices import Choice


class ReduceOp(Choice):
    """How values from several replicas become one."""

    SUM = auto()
    MEAN = auto()


class VariableSynchronization(Choice):
    """When the replicas' updates to a variable are combined. `AUTO` means `ON_WRITE`."""

    AUTO = auto()
    ON_WRITE = auto()
    ON_READ = auto()


class VariableAggregation(Choice):
    """How the replicas' updates to a variable are combined."""

    NONE = auto()
    SUM = auto()
    MEAN = auto()
    ONLY_FIRST_REPLICA = auto()
