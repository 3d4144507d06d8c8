"""Trains a ResNet on augmented digits, and evaluates a moving average of it.

It needs transformers, torchmetrics and scikit-learn, which has the UCI handwritten digits of Alpaydin and Kaynak.

python examples/resnet.py
"""

import torch
import torchmetrics
from sklearn.datasets import load_digits
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from transformers import ResNetConfig, ResNetForImageClassification

import shoal


class Noisy(Dataset):
    def __init__(self, images, labels, noise):
        self.images, self.labels, self.noise = images, labels, noise

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return image + self.noise * torch.randn_like(image), self.labels[index]


def main(strategy, epochs=5, examples=1500, noise=0.1):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.get_default_dtype())[:, None]
    images, labels = torch.nn.functional.interpolate(images, 16), torch.tensor(digits.target)
    training = DataLoader(Noisy(images[:examples], labels[:examples], noise), 64, shuffle=True, num_workers=2)
    training = strategy.distribute_dataset(training)
    held_out = strategy.distribute_dataset(DataLoader(TensorDataset(images[1500:], labels[1500:]), 148))

    with strategy.scope():
        config = ResNetConfig(num_channels=1, embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
        model = shoal.sync_batch_norm(ResNetForImageClassification(config))
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True).eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=epochs * len(training))
        metrics = torchmetrics.MetricCollection(
            {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=10)}
            | {"auroc": torchmetrics.AUROC("multiclass", num_classes=10)}
        )

    def train_step(images, labels):
        optimizer.zero_grad()
        model(images, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()

    @torch.no_grad()
    def test_step(images, labels):
        metrics.update(average(images).logits.softmax(1), labels)

    for epoch in range(epochs):
        for batch in training:
            strategy.run(train_step, args=batch)
            average.update_parameters(model)
        metrics.reset()
        for batch in held_out:
            strategy.run(test_step, args=batch)
        print(f"epoch {epoch}:", {name: round(value.item(), 3) for name, value in metrics.compute().items()})
    return model, average, metrics.compute()


if __name__ == "__main__":
    main(shoal.MirroredStrategy(["cpu:0", "cpu:1"]))
