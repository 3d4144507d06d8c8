"""Trains a small classifier on every task of a cluster, and resumes after a failure or a pre-emption.

python examples/train.py checkpoints
shoal launch --workers 2 --max-restarts 3 examples/train.py checkpoints
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import shoal

parser = argparse.ArgumentParser()
parser.add_argument("directory", help="Where checkpoints go: a path, or a URL such as s3://bucket/run.")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

strategy = shoal.MultiWorkerMirroredStrategy()

torch.manual_seed(0)
inputs = torch.randn(4096, 20)
labels = (inputs @ torch.randn(20, 5)).argmax(1)
batches = strategy.distribute_dataset(DataLoader(TensorDataset(inputs, labels), batch_size=64, shuffle=True))

with strategy.scope():
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def train_step(batch):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


checkpoint = shoal.Checkpoint(
    strategy, options.directory, every_steps=100, model=model, optimizer=optimizer, data=batches
)
step = checkpoint.restore() or 0
while step < options.steps:
    for batch in batches:
        loss = strategy.reduce("mean", strategy.run(train_step, args=(batch,)))
        step += 1
        if strategy.is_chief and step % 50 == 0:
            print(f"step {step}: loss {loss:.4f}")
        checkpoint.maybe_save(step)
        if step == options.steps:
            break
checkpoint.save(step)
