"""Tutorial 1: a training loop of your own, on the devices of one machine. The task is to tell two spirals apart.

python examples/tutorial_custom_loop.py checkpoints
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import shoal


def spirals(count):
    turn, labels = 1 + 5 * torch.rand(count), torch.randint(2, (count,))
    angle = turn + torch.pi * labels
    return TensorDataset(torch.stack([angle.cos(), angle.sin()], 1) * turn[:, None] / 3, labels)


def network():
    return nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))


def main(strategy, directory, epochs=10):
    torch.manual_seed(0)
    # A loader's batches are global. The last is smaller, and still counts exactly.
    training = strategy.distribute_dataset(DataLoader(spirals(1000), batch_size=64, shuffle=True))
    held_out = strategy.distribute_dataset(DataLoader(spirals(301), batch_size=100))

    with strategy.scope():
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    # Steps are written as for one device. The loss needs no scaling by the number of replicas.
    def train_step(points, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        return loss

    @torch.no_grad()
    def test_step(points, labels):
        return model(points).argmax(1) == labels

    checkpoint = shoal.Checkpoint(strategy, directory, model=model, optimizer=optimizer, data=training)
    for epoch in range(checkpoint.restore() or 0, epochs):
        losses = [strategy.reduce("mean", strategy.run(train_step, args=batch)) for batch in training]
        is_right = torch.cat([strategy.gather(strategy.run(test_step, args=batch)) for batch in held_out])
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}, accuracy {is_right.float().mean():.3f}")
        checkpoint.save(epoch + 1)
    return model


if __name__ == "__main__":
    main(shoal.MirroredStrategy(["cpu:0", "cpu:1"]), sys.argv[1])
