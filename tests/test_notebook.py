"""A real Jupyter kernel trains, is interrupted, redefines its step and goes on."""

import pytest
from jupyter_client.manager import KernelManager

SETUP = """
import copy, threading, warnings, shoal, torch
strategy = shoal.MirroredStrategy(["cpu:0", "cpu:1"])

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * GAIN

GAIN = 1.0
with strategy.scope():
    model = Net(200, 200).double()
reference = copy.deepcopy(model)
optimizers = {net: torch.optim.Adam(net.parameters()) for net in (model, reference)}
data = [torch.randn(5, 200).double() for _ in range(3)]

def loss_of(net, x):
    return net(x).square().mean()

def step(net, optimizer, x):
    optimizer.zero_grad()
    loss_of(net, x).backward()
    optimizer.step()

def train_and_compare():
    for batch, whole in zip(strategy.distribute_dataset(data), data):
        strategy.run(step, args=(model, optimizers[model], batch))
        step(reference, optimizers[reference], whole)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    print("same")

train_and_compare()
"""

ENDLESS = """
def endless():
    if shoal.get_replica_context().replica_id_in_sync_group == 1:
        warnings.warn("a helper warns")
        print("a helper waits")
        threading.Event().wait()

strategy.run(endless)
"""

REDEFINED = """
GAIN = 3.0

def loss_of(net, x):
    return net(x).abs().mean()

train_and_compare()

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

model.__class__ = reference.__class__ = Net
train_and_compare()
"""


@pytest.fixture
def execute(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel()
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready()

    def execute(code, interrupt_at=None):
        shown = []

        def on_output(message):
            shown.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at in shown[-1]:
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=on_output, stop_on_error=False)["content"]
        return reply.get("ename"), "".join(shown)

    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_notebook(execute):
    assert execute(SETUP) == (None, "same\n")
    error, shown = execute(ENDLESS, interrupt_at="a helper waits")
    assert error == "KeyboardInterrupt"
    assert "UserWarning: a helper warns" in shown
    assert execute(REDEFINED) == (None, "same\nsame\n")
