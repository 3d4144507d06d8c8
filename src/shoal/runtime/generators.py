"""The script's own random generators: PyTorch's, Python's and NumPy's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

State = dict[str, Any]

PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPY: Any = np.random.rand.__self__  # type: ignore[attr-defined]


def get_state() -> State:
    """Their states, as plain data."""
    version, words, gauss = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "random": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }


def set_state(state: State) -> None:
    """Takes what `get_state` returned, in this process or another."""
    version, words, gauss = state["random"]
    torch.set_rng_state(state["torch"].cpu())
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])


def seed_all(seed: int) -> None:
    """Starts a stream in each. It does not count as the script's seeding, which restarts the streams of steps."""
    torch.default_generator.manual_seed(seed)
    PYTHON.seed(seed)
    NUMPY.seed(~seed & 0xFFFFFFFF)  # It would otherwise draw the very bits that PyTorch does.


@contextmanager
def restoring() -> Iterator[None]:
    """A block whose draws leave no trace."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
