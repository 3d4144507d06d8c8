"""The commands and their options. Each imports its work when it runs, so that `--help` is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.errors import UnavailableError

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


@contextmanager
def _reaching_others() -> Iterator[None]:
    try:
        yield
    except (OSError, UnavailableError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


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
        str | None,
        _either_spelling(
            "distribution_strategy",
            "Any name that the factory takes, such as off, one_device, central_storage or mesh. "
            "By default mirrored, or multi_worker_mirrored in a cluster.",
        ),
    ] = None,
    num_gpus: Annotated[
        int | None, _either_spelling("num_gpus", "By default all. With none, there are two CPU replicas.")
    ] = None,
    all_reduce_alg: Annotated[
        str | None,
        _either_spelling("all_reduce_alg", "nccl, ring, hierarchical_copy, shared_memory or reduction_to_one_device."),
    ] = None,
    num_packs: Annotated[int, _either_spelling("num_packs", "Into how many tensors gradients are joined.")] = 1,
    worker_hosts: Annotated[
        str | None, _either_spelling("worker_hosts", "Every worker's host:port, with commas between them.")
    ] = None,
    task_index: Annotated[int, _either_spelling("task_index", "Which of the worker hosts this process is.")] = -1,
) -> None:
    """Train a small byte-level transformer, and let it write."""
    from shoal.cli import demo
    from shoal.strategies.default import get_strategy
    from shoal.strategies.factory import recipe_for

    with _checking_options(), _reaching_others():
        name = demo.strategy_for_cluster(distribution_strategy, worker_hosts, task_index)
        build, arguments = recipe_for(name, num_gpus, all_reduce_alg, num_packs, cpus=2)
        corpus = demo.read_corpus(text)
        strategy = build(*arguments) or get_strategy()
    with strategy:
        demo.train_and_show(strategy, corpus, steps)


@app.command(context_settings={"allow_interspersed_args": False})
def launch(
    script: Annotated[str, typer.Argument(help="What every task runs.", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="How many workers, besides any chief.")] = 1,
    ps: Annotated[int, typer.Option(min=0, help="How many parameter servers.")] = 0,
    chief: Annotated[bool, typer.Option("--chief", help="Add a chief. Without one, worker 0 acts as it.")] = False,
    evaluator: Annotated[bool, typer.Option("--evaluator", help="Add an evaluator.")] = False,
    max_restarts: Annotated[
        int, typer.Option("--max-restarts", "--max_restarts", min=0, help="How often to start again after a failure.")
    ] = 0,
    module: Annotated[bool, typer.Option("--module", "-m", help="Run the script as `python -m` does.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Place the tasks on this Ray cluster: host:port, or auto.")
    ] = None,
    cpus_per_task: Annotated[float | None, typer.Option(min=0, help="What to ask Ray for. By default 1.")] = None,
    gpus_per_task: Annotated[float | None, typer.Option(min=0, help="What to ask Ray for. By default 0.")] = None,
) -> None:
    """Run a script as every task of a cluster, on this host or on Ray."""
    from shoal.cli import launch
    from shoal.launcher.job import Job

    with _checking_options(), _reaching_others():
        command = launch.python_arguments(script, arguments or [], is_module=module)
        job = Job(command, workers, ps, chief, evaluator, max_restarts)
        status = launch.run(job, ray, cpus_per_task, gpus_per_task)
    raise typer.Exit(status)


@app.command()
def serve(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen. By default, where the cluster says.")
    ] = None,
) -> None:
    """Start a task with no script, which serves one job after another."""
    from shoal.remote.server import Server

    with _checking_options(), _reaching_others():
        Server(address).join()


@app.command()
def doctor(
    timeout: Annotated[float, typer.Option(min=0.1, help="How many seconds to wait for the other tasks.")] = 60,
) -> None:
    """Check a cluster. Start it on every task, in the same way as the training script."""
    from shoal.cli import doctor

    with _checking_options(), _reaching_others():
        doctor.examine(timeout)


@app.command()
def bench(
    suite: Annotated[
        list[str] | None,
        typer.Option(
            help="Such as steps, workers or mesh; an unknown name lists them all. Repeat it for several. "
            "By default, all that this machine can run."
        ),
    ] = None,
    workload: Annotated[
        list[str] | None, typer.Option(help="For training: tiny, wide, cnn, lm, rec or deep. By default all but deep.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many times each contender takes its turn.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, help="About how long a turn lasts.")] = 0.5,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results to this file.")] = None,
    chart: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw the results of steps, all_reduce and calls in this file.")
    ] = None,
    tensorflow: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A Python that has TensorFlow, as a peer.")
    ] = None,
    jax: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A Python that has JAX and Optax, as a peer.")
    ] = None,
) -> None:
    """Measure Shoal beside its peers. Run nothing else meanwhile."""
    from shoal.cli.bench import catalogue, measuring, report

    with _checking_options():
        chosen = catalogue.chosen_suites(suite), catalogue.chosen_workloads(workload)
        settings = measuring.Settings(*chosen, rounds, seconds, tensorflow, jax)
        report.check_outputs(json, chart)
    report.run_and_report(settings, json, chart)
