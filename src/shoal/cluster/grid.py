"""The shape of a mesh, and each position's neighbours in it."""

import math
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

DATA = ("batch", "shard")
"""The dimensions along which a batch is split."""


class Grid(NamedTuple):
    """Positions are numbered with `model` changing fastest, since it has the most traffic."""

    batch: int = 1
    shard: int = 1
    model: int = 1

    @staticmethod
    def parse(sizes: Mapping[str, int], devices: int | None) -> "Grid":
        """One size may be -1, for whatever is left of the `devices`. If that is None, any number will do."""
        known = {str(name).strip().lower(): size for name, size in sizes.items()}
        for name, size in known.items():
            if name not in Grid._fields:
                raise ValueError(f"The mesh has a dimension {name!r}. The dimensions are 'batch', 'shard' and 'model'.")
            if type(size) is not int or (size < 1 and (size != -1 or list(known.values()).count(-1) > 1)):
                raise ValueError(
                    f"The mesh's {name!r} is {size!r}. Give a whole number from 1, or one -1 for the rest."
                )
        fixed = abs(math.prod(known.values()))
        grid = Grid(**{name: size if size > 0 else max(1, (devices or 0) // fixed) for name, size in known.items()})
        if devices not in (None, grid.size):
            raise ValueError(
                f"The mesh {dict(sizes)} has {grid.size} positions, and there are {devices} devices. "
                "Make the product of its sizes the number of devices."
            )
        return grid

    @property
    def size(self) -> int:
        return math.prod(self)

    @property
    def splits_models(self) -> bool:
        return self.size > self.batch

    def lane(self, rank: int, dimensions: tuple[str, ...]) -> tuple[int, ...]:
        """The positions that differ from `rank` in these dimensions only."""
        places = list(product(*map(range, self)))
        fixed = [axis for axis, name in enumerate(self._fields) if name not in dimensions]
        return tuple(other for other, place in enumerate(places) if all(place[i] == places[rank][i] for i in fixed))
