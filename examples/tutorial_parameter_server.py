"""Tutorial 3: workers that train without waiting for each other, on weights that parameter servers hold.

python examples/tutorial_parameter_server.py
shoal launch --workers 3 --ps 2 examples/tutorial_parameter_server.py

With no cluster, the strategy starts one on this machine. In a cluster, only the coordinator gets past building it.
"""

import itertools

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from tutorial_custom_loop import network, spirals

import shoal


def main(strategy, epochs=5, steps=50):
    torch.manual_seed(0)
    coordinator = shoal.ClusterCoordinator(strategy)
    training, held_out = spirals(1000), spirals(300)

    # Each worker calls this, and reads its own part of the data for as long as it is given steps.
    def batches(context):
        part = range(context.input_pipeline_id, len(training), context.num_input_pipelines)
        return itertools.cycle(DataLoader(training, batch_size=64, sampler=part))

    iterator = iter(coordinator.create_per_worker_dataset(batches))

    with strategy.scope():
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def train_step(iterator):
        points, labels = next(iterator)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        return loss

    for epoch in range(epochs):
        losses = [coordinator.schedule(train_step, args=(iterator,)) for _ in range(steps)]
        coordinator.join()
        # The script's model has the servers' values, so it is evaluated as any other.
        points, labels = held_out.tensors
        accuracy = (model(points).argmax(1) == labels).float().mean()
        print(f"epoch {epoch}: loss {sum(coordinator.fetch(losses)) / steps:.3f}, accuracy {accuracy:.3f}")
    return model


if __name__ == "__main__":
    with shoal.ParameterServerStrategy(variable_partitioner=shoal.FixedShardsPartitioner(2)) as strategy:
        main(strategy)
