"""What each private name of PyTorch must do for Shoal, so that a release that changes one fails here."""

import datetime

import pytest
import torch
from torch import nn

from shoal import torch_internals as internals
from shoal.training.split_update import ELEMENTWISE


@pytest.mark.parametrize(
    "write",
    [lambda t: t.data.add_(1), lambda t: t[1:].zero_(), lambda t: t.numpy(), lambda t: torch._foreach_add_([t], 1)],
)
def test_writes_clear_the_mark_without_moving_the_memory(write):
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    internals.mark_unwritten(tensor)
    assert internals.storage_address(tensor[1:]) == address
    assert (tensor @ tensor, internals.is_unwritten(tensor)) == (4, True)
    write(tensor)
    assert (tensor.data_ptr(), internals.is_unwritten(tensor)) == (address, False)


def test_numpy_alias_can_be_noticed():
    storage = (tensor := torch.ones(4)).untyped_storage()
    array = tensor.numpy()
    assert (storage.resizable(), internals.storage_users(storage)) == (False, 2)
    del array
    assert internals.storage_users(storage) == 1


@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch 2.11 cannot swap memory.")
def test_swap_memory_moves_every_view():
    view, other = torch.zeros(4)[2:], torch.arange(4.0)
    internals.swap_memory(view.untyped_storage(), other.untyped_storage())
    assert (view.tolist(), other.tolist()) == ([2, 3], [0] * 4)


def test_version_and_sparse_parts():
    assert internals.version(torch.ones(1).add_(1)) == 1
    with torch.inference_mode():
        assert internals.version(torch.ones(1)) == 0
    indices, values = internals.sparse_parts(torch.tensor([0.0, 2.0]).to_sparse())
    assert (indices.tolist(), values.tolist()) == ([[1]], [2])


class Refusing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise AssertionError


def test_subclasses():
    tensor = internals.as_subclass(Refusing, torch.ones(1), True)
    for bypass in (internals.no_torch_function, internals.no_subclass_function):
        with bypass():
            assert tensor.requires_grad
    assert not internals.intercepts_operators(tensor)
    with torch._subclasses.FakeTensorMode():
        assert internals.intercepts_operators(torch.ones(1))


def test_where_code_is_running():
    def flags():
        return (
            internals.in_backward_pass(),
            internals.in_function_transform(),
            bool(internals.has_torch_function_mode()),
        )

    seen, weight = [flags()], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: seen.append(flags()))
    weight.register_post_accumulate_grad_hook(lambda _: None)
    weight.backward()
    torch.vmap(lambda x: seen.append(flags()) or x)(weight)
    with torch.device("cpu"):
        seen.append(flags())
    assert seen == [(False, False, False), (True, False, False), (False, True, False), (False, False, True)]
    assert len(getattr(weight, internals.TENSOR_HOOKS)) == len(getattr(weight, internals.ACCUMULATION_HOOKS)) == 1


def test_settings():
    read, write = internals.CPU_MATMUL_PRECISION
    before = read()
    try:
        write("bf16")
        torch.use_deterministic_algorithms(True, warn_only=True)
        assert read() == torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        assert internals.is_deterministic() is internals.only_warns_of_nondeterminism() is True
    finally:
        write(before)
        torch.use_deterministic_algorithms(False)


def test_kernel_choices():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert [read() for read, _ in internals.KERNEL_CHOICES] == [True, True, False, False, False]
    for read, write in internals.KERNEL_CHOICES:
        write(not (before := read()))
        assert read() != before
        write(before)


def test_modules():
    assert set(internals.GLOBAL_MODULE_HOOKS) <= vars(nn.modules.module).keys()
    layer = nn.BatchNorm2d(1)
    assert "weight" in getattr(layer, internals.PARAMETERS)
    assert "running_mean" in getattr(layer, internals.BUFFERS)
    assert isinstance(layer, internals.BATCH_NORM_LAYER)
    assert isinstance(nn.InstanceNorm1d(1), internals.NORMALIZATION_LAYER)


def test_functions_that_are_looked_up_for_each_call(monkeypatch):
    for module, name in (*internals.LOSS_KERNELS, internals.SEEDING):
        monkeypatch.setattr(module, name, lambda *args: args)
    assert nn.CrossEntropyLoss()(1, 2)[2:5] == (None, internals.MEAN_REDUCTION, -100)
    assert nn.NLLLoss(reduction="sum")(1, 2)[2:] == (None, internals.SUM_REDUCTION, -100)
    assert torch.manual_seed(3) == (3,)


@pytest.mark.parametrize("kind", sorted(ELEMENTWISE, key=repr))
def test_optimizers(kind):
    weight = nn.Parameter(torch.ones(2))
    weight.grad, optimizer = torch.ones(2), kind([weight])
    internals.enable_step_hooks(optimizer)
    assert internals.runs_step_hooks(kind.step)
    hooks = internals.count_step_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("A hook was called."))
    assert internals.count_step_hooks(optimizer) == hooks + 1
    internals.create_state(optimizer)
    created = list(optimizer.state[weight])
    assert weight.tolist() == [1, 1]
    internals.step_without_hooks(optimizer)
    assert weight[0] < 1
    assert list(optimizer.state[weight]) == created


def test_process_group():
    group = internals.process_group(
        "gloo", torch.distributed.HashStore(), 0, 1, "127.0.0.1", datetime.timedelta(seconds=60)
    )
    assert group.size() == 1
    assert not torch.distributed.is_initialized()


def is_compiling():
    return torch.ones(1) * torch.compiler.is_compiling()


def test_compilation():
    internals.import_compiler()
    compiled = torch.compile(is_compiling, backend="eager", fullgraph=True)
    assert (internals.uncompiled(compiled), internals.uncompiled(is_compiling)) == (is_compiling, None)
    original, options = internals.compilation_of(compiled)
    assert options["nopython"]
    assert internals.compile_again(original, options)() == 1
    hidden = internals.eagerly(is_compiling)
    assert torch.compile(lambda: hidden(), backend="eager")() == 0
    module = torch.compile(layer := nn.Tanh(), backend="eager")
    assert (internals.is_compiled_module(module), internals.is_compiled_module(layer)) == (True, False)
    assert internals.compilation_of(module)[0] is layer
