"""Comparing a user's training under a strategy with the same in plain PyTorch."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from shoal.data.batches import to_device
from shoal.strategies.base import Strategy
from shoal.testing.stock import compiles_steps

_KNOWN_DIFFERENCES = {
    "Dropout": "Each replica draws its own dropout masks: set the probability to 0 for this test.",
    "BatchNorm": "Batch normalisation uses each replica's own statistics, unless shoal.sync_batch_norm is applied.",
}


def assert_same_training(
    strategy: Strategy,
    build: Callable[[], Any],
    step: Callable[..., Any],
    batches: Iterable[Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Trains under the strategy and in plain PyTorch, and fails at the first step after which they differ.

    Args:
        strategy: Any. Under parameter servers the steps run one at a time.
        build: Returns a model and an optimizer, or any tuple of modules, optimizers, schedulers and so on. It is
            called twice with one seed, once in the strategy's scope. Whatever has a `state_dict` is compared.
        step: Called as `step(model, optimizer, batch)`, with all that `build` returned. If it returns a scalar
            tensor, that is compared as the loss.
        batches: Global batches, such as a DataLoader's. They are read once.
        rtol: As for `torch.testing.assert_close`, whose defaults depend on the dtype. Give both or neither.
        atol: Likewise.
    """
    __tracebackhide__ = True
    if not (batches := _seeded(lambda: list(batches), strategy.device)):
        raise ValueError("batches is empty, so nothing would be compared. Pass at least one batch.")
    plain = _as_tuple(_seeded(build, strategy.device))
    for module in plain:
        if isinstance(module, nn.Module):
            module.to(strategy.device)
    with strategy.scope():
        ours = _as_tuple(_seeded(build, strategy.device))
    if not (names := _names(plain)):
        raise TypeError(f"build returned {plain!r}, in which nothing has a state_dict. Return (model, optimizer).")

    # Compiled, even a float64 optimizer works out its step size in float32.
    differ = partial(_difference, rtol=rtol, atol=atol, as_float32=compiles_steps(strategy))

    def compare(when: str, losses: dict[str, tuple[Any, Any]]) -> None:
        __tracebackhide__ = True
        pairs: dict[str, tuple[Any, Any]] = {}
        for position, name in names.items():
            actual = dict(_entries(name, strategy.state_dict(ours[position])))
            expected = dict(_entries(name, plain[position].state_dict()))
            pairs |= {key: (actual.get(key), expected.get(key)) for key in expected | actual}
        differences = {key: text for key, pair in (pairs | losses).items() if (text := differ(*pair))}
        if differences:
            raise AssertionError(_describe(when, strategy, differences, plain))

    compare("Before the first step", {})
    wholes = copy.deepcopy(batches)  # A step may write to its batch.
    for number, (batch, whole) in enumerate(zip(strategy.distribute_dataset(batches), wholes, strict=True), start=1):
        expected = step(*plain, to_device(whole, strategy.device))
        result, losses = strategy.run(step, args=(*ours, batch)), {}
        if isinstance(expected, torch.Tensor) and expected.ndim == 0 and expected.is_floating_point():
            losses["loss"] = strategy.reduce(strategy.loss_reduction, result), expected.detach()
        compare(f"After step {number} of {len(wholes)}", losses)


def _seeded(make: Callable[[], Any], device: torch.device) -> Any:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(0)
        return make()


def _as_tuple(built: Any) -> tuple[Any, ...]:
    return tuple(built) if isinstance(built, tuple | list) else (built,)


def _names(objects: tuple[Any, ...]) -> dict[int, str]:
    """By position, with modules first, since a parameter says more than the optimizer's state for it."""
    kinds = {
        position: "model" if isinstance(one, nn.Module) else type(one).__name__
        for position, one in sorted(enumerate(objects), key=lambda pair: not isinstance(pair[1], nn.Module))
        if hasattr(one, "state_dict")
    }
    repeated = {kind for kind in kinds.values() if list(kinds.values()).count(kind) > 1}
    return {position: f"{kind}[{position}]" if kind in repeated else kind for position, kind in kinds.items()}


def _entries(name: str, state: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _entries(f"{name}.{key}", value)
    elif isinstance(state, torch.Tensor):
        yield name, state.detach().to_dense()
    elif isinstance(state, int | float):
        yield name, state


def _difference(actual: Any, expected: Any, rtol: float | None, atol: float | None, as_float32: bool) -> str | None:
    if actual is None or expected is None:
        return f"It exists only {'in plain PyTorch' if actual is None else 'under the strategy'}."
    if as_float32 and isinstance(expected, torch.Tensor) and expected.dtype == actual.dtype == torch.float64:
        actual, expected = actual.float(), expected.float()
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, check_device=False)
    except AssertionError as error:
        return str(error).partition("\n\n")[2] or str(error)
    return None


def _describe(when: str, strategy: Strategy, differences: dict[str, str], objects: tuple[Any, ...]) -> str:
    first, *others = differences
    lines = [f"{when}, `{first}` differs between {strategy!r} and plain PyTorch.", differences[first]]
    if others:
        lines.append(f"So do {len(others)} more: {', '.join(others[:5])}{', ...' if others[5:] else '.'}")
    layers = {type(layer).__name__ for one in objects if isinstance(one, nn.Module) for layer in one.modules()}
    return "\n".join(lines + [why for kind, why in _KNOWN_DIFFERENCES.items() if any(kind in name for name in layers)])
