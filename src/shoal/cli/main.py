"""The commands and their options. Each imports its work when it runs, so that `--help` is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(
    help="The distribution strategies of tf.distribute, for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _either_spelling(name: str, help: str) -> Any:
    """TensorFlow's scripts write options with underscores, and most others with dashes."""
    return typer.Option(f"--{name}", f"--{name.replace('_', '-')}", help=help)


@contextmanager
def _checking_options() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


@app.command()
def demo(
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="A file to learn from. By default, Python's language reference."
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many batches to train on.")] = 700,
    distribution_strategy: Annotated[
        str, _either_spelling("distribution_strategy", "off, default, one_device, mirrored or central_storage.")
    ] = "mirrored",
    num_gpus: Annotated[
        int | None, _either_spelling("num_gpus", "By default all. With none, there are two CPU replicas.")
    ] = None,
    all_reduce_alg: Annotated[
        str | None,
        _either_spelling("all_reduce_alg", "nccl, hierarchical_copy, shared_memory or reduction_to_one_device."),
    ] = None,
    num_packs: Annotated[int, _either_spelling("num_packs", "Into how many tensors gradients are joined.")] = 1,
) -> None:
    """Train a small byte-level transformer, and let it write."""
    from shoal.cli import demo
    from shoal.strategies.default import get_strategy
    from shoal.strategies.factory import recipe_for

    with _checking_options():
        build, arguments = recipe_for(distribution_strategy, num_gpus, all_reduce_alg, num_packs, cpus=2)
        corpus = demo.read_corpus(text)
        strategy = build(*arguments) or get_strategy()
    with strategy:
        demo.train_and_show(strategy, corpus, steps)


@app.command()
def bench(
    suite: Annotated[
        list[str] | None, typer.Option(help="steps, all_reduce, calls or leaks. Repeat it for several. By default all.")
    ] = None,
    workload: Annotated[
        list[str] | None, typer.Option(help="For steps: tiny, wide, cnn, lm, rec or deep. By default all but deep.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many times each contender takes its turn.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, help="About how long a turn lasts.")] = 1.0,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results to this file.")] = None,
    tensorflow: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A Python that has TensorFlow, as a peer for calls."),
    ] = None,
) -> None:
    """Measure Shoal on two CPU replicas, beside its peers. Run nothing else meanwhile."""
    from shoal.cli.bench import report, suites

    with _checking_options():
        settings = suites.Settings.checked(suite, workload, rounds, seconds, tensorflow)
        if json is not None and not json.parent.is_dir():
            raise ValueError(f"--json names a file in {str(json.parent)!r}, which is not a folder. Create it first.")
    report.run_and_report(settings, json)
