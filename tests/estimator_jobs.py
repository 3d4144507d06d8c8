"""A small job for the Estimator's tests, and the same in plain PyTorch. Tasks import this, so it is kept light."""

import itertools
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shoal

_draw = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
X = _draw(25, 4)
Y = (X @ _draw(4, 3)).argmax(1)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def metrics_fn(model, batch):
    return {"accuracy": model(batch[0]).argmax(1) == batch[1]}


def model_fn(params):
    torch.manual_seed(1)
    width = params.get("width", 6)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(params.get("dropout", 0)), nn.Tanh(), nn.Linear(width, 3))
    model = shoal.get_strategy().shard(model.double())
    optimizer = torch.optim.Adam(model.parameters(), lr=params.get("lr", 0.05))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts = {"loss_fn": loss_fn, "metrics_fn": metrics_fn, "scheduler": scheduler} | params.get("parts", {})
    return shoal.EstimatorSpec(model=model, optimizer=optimizer, **parts)


def shuffled():
    """The last batch has one example, which leaves a replica idle."""
    return DataLoader(TensorDataset(X, Y), batch_size=8, shuffle=True)


def in_order():
    return DataLoader(TensorDataset(X, Y), batch_size=8)


def generated():
    for indices in torch.randperm(len(X)).split(8):
        yield X[indices], Y[indices]


def estimator(folder, strategy=None, params=None, model_fn=model_fn, warm_start_from=None, **settings):
    config = shoal.RunConfig(train_distribute=strategy, **{"tensorboard": False} | settings)
    return shoal.Estimator(model_fn, folder, config, params, warm_start_from)


def plainly(steps, input_fn=shuffled, batches_per_step=1, clip=None, spec=None):
    spec = spec or model_fn({})
    batches = itertools.chain.from_iterable(input_fn() for _ in itertools.count())
    for _ in range(steps):
        spec.model.zero_grad()
        spec.loss_fn(
            spec.model, list(map(torch.cat, zip(*itertools.islice(batches, batches_per_step), strict=True)))
        ).backward()
        if clip:
            nn.utils.clip_grad_norm_(spec.model.parameters(), clip)
        for part in (*spec.optimizers, *spec.schedulers):
            part.step()
    return spec.model


def weights_of(trained, step=None):
    """Any task can ask, unlike with `export`."""
    with shoal.Checkpoint(shoal.get_strategy(), trained.model_dir).reading(step) as stored:
        return stored.state("model")


def saved_steps(folder):
    return shoal.Checkpoint(shoal.get_strategy(), folder).steps()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class At(shoal.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, run):
        if run.step == self.step:
            self.action(run)
