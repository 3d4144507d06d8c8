"""Learns to read handwritten digits: alone, as any task of a cluster, or as the client of one.

    python examples/estimator_digits.py runs/digits
    python examples/estimator_digits.py runs/digits --strategy mirrored --cpus 2
    shoal launch --workers 2 --evaluator examples/estimator_digits.py runs/digits
    shoal launch --chief --workers 2 --ps 1 --evaluator examples/estimator_digits.py runs/digits
    python examples/estimator_digits.py runs/digits --remote '{"worker": ["node1:2222", "node2:2222"]}'

It needs scikit-learn, whose 1,797 images are from Optical Recognition of Handwritten Digits, by E. Alpaydin and
C. Kaynak (1998), in the UCI Machine Learning Repository.
"""

import argparse
import json

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shoal


def model_fn(params):
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
    return shoal.EstimatorSpec(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, params["steps"]),
        loss_fn=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        metrics_fn=lambda model, batch: {"accuracy": model(batch[0]).argmax(1) == batch[1]},
    )


def digits(*, held_out):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    chosen = (torch.arange(len(labels)) % 5 == 0) == held_out
    return TensorDataset(images[chosen].float() / 16, labels[chosen])


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model_dir")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--strategy", help="by default, the one that suits the cluster")
parser.add_argument("--cpus", type=int, help="CPU replicas for mirrored, central_storage or mesh, in place of GPUs")
parser.add_argument("--remote", type=json.loads, help="a cluster of tasks that run `shoal serve`")
options = parser.parse_args()

strategy = options.strategy
if options.cpus:
    kinds = {
        "mirrored": shoal.MirroredStrategy,
        "central_storage": shoal.CentralStorageStrategy,
        "mesh": shoal.MeshStrategy,
    }
    strategy = kinds[strategy or "mirrored"]([f"cpu:{index}" for index in range(options.cpus)])

torch.manual_seed(0)
training, held_out = digits(held_out=False), digits(held_out=True)
config = shoal.RunConfig(
    train_distribute=strategy, remote_cluster=options.remote, save_checkpoints_steps=100, save_summary_steps=20
)
metrics = shoal.train_and_evaluate(
    shoal.Estimator(model_fn, options.model_dir, config, params={"steps": options.steps}),
    shoal.TrainSpec(lambda: DataLoader(training, batch_size=64, shuffle=True), max_steps=options.steps),
    shoal.EvalSpec(
        lambda: DataLoader(held_out, batch_size=256),
        exporters=[shoal.LatestExporter(), shoal.BestExporter("accuracy", "max")],
    ),
)
if metrics is not None:
    print(json.dumps(metrics))
