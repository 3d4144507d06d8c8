"""Trains with `torch.compile` on the model, or on the whole step. Nothing is compiled again after the second step.

python examples/compiled.py
"""

import torch
from torch import nn
from torch.nn import functional as F

import shoal


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, hidden):
        return hidden + F.gelu(self.layer(hidden))


def main(strategy, whole_step=True, backend="inductor", steps=8):
    torch.manual_seed(0)
    with strategy.scope():
        model = strategy.shard(nn.Sequential(nn.Linear(20, 256), Block(), Block(), nn.Linear(256, 5)))
        # PyTorch compiles a float into the graph, so a rate that changes has to be a tensor.
        optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(3e-3))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def train_step(inputs, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    if whole_step:
        train_step = torch.compile(train_step, backend=backend)
    else:
        model = torch.compile(model, backend=backend)

    rule, losses = torch.randn(20, 5), []
    batches = [(inputs, (inputs @ rule).argmax(1)) for inputs in torch.randn(steps, 64, 20)]
    for step, batch in enumerate(strategy.distribute_dataset(batches)):
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            losses.append(strategy.reduce("mean", strategy.run(train_step, args=batch)))
        schedule.step()
        print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(shoal.MirroredStrategy(["cpu:0", "cpu:1"]))
