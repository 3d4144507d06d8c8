"""What `shoal.testing` offers, besides each combination and list under its own name."""

from shoal.testing.choosing import (
    all_strategy_combinations,
    all_strategy_combinations_minus_default,
    all_strategy_minus_default_and_tpu_combinations,
    combinations,
    strategies,
    strategy_minus_tpu_combinations,
    tpu_strategy_combinations,
)
from shoal.testing.combination import Combination
from shoal.testing.named import (
    DEFAULT_PARTITIONER,
    graph_and_eager_modes,
    parameter_server_strategy_fn,
    set_virtual_cpus_to_at_least,
)
from shoal.testing.outcomes import Outcome
from shoal.testing.points import point
from shoal.testing.runner import MultiProcessRunner
from shoal.testing.training import assert_same_training

__all__ = [
    "DEFAULT_PARTITIONER",
    "Combination",
    "MultiProcessRunner",
    "Outcome",
    "all_strategy_combinations",
    "all_strategy_combinations_minus_default",
    "all_strategy_minus_default_and_tpu_combinations",
    "assert_same_training",
    "combinations",
    "graph_and_eager_modes",
    "parameter_server_strategy_fn",
    "point",
    "set_virtual_cpus_to_at_least",
    "strategies",
    "strategy_minus_tpu_combinations",
    "tpu_strategy_combinations",
]
