"""Keeping the weights of some of the checkpoints that have been evaluated."""

import re
from abc import ABC, abstractmethod
from typing import final

from shoal.checkpoint.reading import Stored
from shoal.checkpoint.schedule import whole_number
from shoal.estimator import weights
from shoal.estimator.hooks import Metrics, Mode, mode_for
from shoal.estimator.model_dir import ModelDir, file_of


class Exporter(ABC):
    """Writes `export/NAME/step-N.pt`, a `state_dict` for `torch.load`, and then its metrics, as `step-N.json`."""

    def __init__(self, name: str, keep: int | None) -> None:
        if not re.fullmatch(r"\w[\w.-]*", str(name)):
            raise ValueError(f"name={name!r} cannot be a folder's. Use letters, digits, '_', '.' and '-'.")
        self.name, self._keep = name, None if keep is None else whole_number("keep", keep, 1)

    @abstractmethod
    def _ranked(self, candidates: list[Metrics]) -> list[Metrics]:
        """Those worth keeping, the worthiest first."""

    def export(self, model_dir: ModelDir, stored: Stored, metrics: Metrics) -> None:
        """What it has exported is read from the folder, so a restart changes nothing."""
        folder = f"export/{self.name}"
        others = [step for step in model_dir.steps(folder, ".json") if step != stored.step]
        earlier = filter(None, (model_dir.read(file_of(folder, step, ".json")) for step in others))
        kept = {each["global_step"] for each in self._ranked([*earlier, metrics])[: self._keep]}
        if stored.step in kept:
            with model_dir.writing(file_of(folder, stored.step, ".pt")) as file:
                weights.export(stored, file)
            model_dir.write(file_of(folder, stored.step, ".json"), metrics)
        for suffix in (".json", ".pt"):
            for step in set(model_dir.steps(folder, suffix)) - kept:
                model_dir.remove(file_of(folder, step, suffix))


@final
class LatestExporter(Exporter):
    """Keeps the last `keep` checkpoints that have been evaluated, or all with None."""

    def __init__(self, name: str = "latest", keep: int | None = 1) -> None:
        super().__init__(name, keep)

    def _ranked(self, candidates: list[Metrics]) -> list[Metrics]:
        return candidates[::-1]


@final
class BestExporter(Exporter):
    """Keeps the `keep` checkpoints whose `metric` is lowest, with mode `min`, or highest, with `max`."""

    def __init__(
        self, metric: str = "loss", mode: Mode | str | None = None, name: str = "best", keep: int | None = 1
    ) -> None:
        super().__init__(name, keep)
        self._metric, self._mode = metric, mode_for(metric, mode)

    def _ranked(self, candidates: list[Metrics]) -> list[Metrics]:
        return self._mode.best(self._metric, candidates)
