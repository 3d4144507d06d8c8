"""`shoal demo`: an ordinary training loop, under any strategy."""

import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler

from shoal.cli.transformer import Transformer
from shoal.cluster.discovery import configure_cluster
from shoal.strategies.base import Strategy

_MULTI_WORKER = "multi_worker_mirrored"
_CONTEXT, _BATCH = 64, 16
_SMALLEST_TEXT, _LARGEST_TEXT = 1_000, 1 << 30
_MOST_HELD_OUT = 50_000


def strategy_for_cluster(name: str | None, worker_hosts: str | None, task_index: int) -> str:
    """Describes the cluster that the options give, and returns the name of the strategy to train with."""
    if task_index != -1 and not worker_hosts:
        raise ValueError(f"--task_index {task_index} says which of the --worker_hosts this is, and none are given.")
    workers = configure_cluster(worker_hosts, task_index)
    if name is None:
        return _MULTI_WORKER if workers > 1 else "mirrored"
    if workers > 1 and name.strip().lower().replace("-", "_") != _MULTI_WORKER:
        raise ValueError(f"Under {name!r} each of the {workers} workers would train alone. Use {_MULTI_WORKER!r}.")
    return name


def read_corpus(path: Path | None) -> torch.Tensor:
    """The bytes of a file, or of the language reference that ships with Python."""
    if path is None:
        # Its indentation and the rules of its tables are all that a short run would learn.
        data = re.sub(r"[\s|+=*-]{2,}", " ", "\n".join(dict.fromkeys(topics.values()))).encode()
    elif path.stat().st_size > _LARGEST_TEXT:
        raise ValueError(f"{str(path)!r} has {path.stat().st_size:,} bytes, and the limit is 1 GiB. Use part of it.")
    else:
        data = path.read_bytes()
    if len(data) < _SMALLEST_TEXT:
        raise ValueError(f"{str(path)!r} has {len(data)} bytes, and {_SMALLEST_TEXT:,} are needed. Use a longer text.")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def train_and_show(strategy: Strategy, corpus: torch.Tensor, steps: int) -> None:
    """Trains. The chief prints the loss on held-out text and a sample."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not strategy.is_chief)
    console.print(f"Training on {len(corpus):,} bytes with {strategy!r}")
    torch.manual_seed(0)
    cut = len(corpus) - min(len(corpus) // 10, _MOST_HELD_OUT)
    training = corpus[:cut].unfold(0, _CONTEXT + 1, 1)
    held_out = corpus[cut:].unfold(0, _CONTEXT + 1, _CONTEXT)
    sampler = RandomSampler(training, replacement=True, num_samples=steps * _BATCH)
    batches = strategy.distribute_dataset(DataLoader(training, _BATCH, sampler=sampler))  # type: ignore[arg-type]

    with strategy.scope():
        model = Transformer(vocabulary=256, context=_CONTEXT, width=128, layers=2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def loss_on(windows: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(windows[:, :-1].long()).flatten(0, 1), windows[:, 1:].long().flatten())

    def step(windows: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_on(windows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console) as progress:
        bar = progress.add_task("starting", total=steps)
        last = time.perf_counter()
        for batch in batches:
            loss = strategy.reduce("mean", strategy.run(step, args=(batch,)))
            scheduler.step()
            last, began = time.perf_counter(), last
            throughput = _BATCH * _CONTEXT / (last - began)
            progress.update(bar, advance=1, description=f"loss {loss:.3f}  {throughput:,.0f} bytes/s")

    model.eval()
    with torch.no_grad():
        (everything,) = strategy.distribute_dataset([held_out])
        console.print(f"Held-out loss: {strategy.reduce('mean', strategy.run(loss_on, args=(everything,))):.3f}")
        console.print(f"Sample:\n{_sample(model, held_out[0, :8].long().to(strategy.device))}")


def _sample(model: Transformer, tokens: torch.Tensor, length: int = 240) -> str:
    for _ in range(length):
        scores = model(tokens[None, -_CONTEXT:])[0, -1]
        tokens = torch.cat([tokens, torch.multinomial((scores / 0.6).softmax(-1), 1)])
    text = bytes(tokens.tolist()).decode(errors="replace")
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
