"""The benchmark's suites for training. Each checks by itself that it reaches plain PyTorch's numbers."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def first_table(folder, suite, *more):
    options = f"--suite={suite}", "--workload=tiny", "--rounds=1", "--seconds=0", f"--json={folder}/out.json"
    subprocess.run([sys.executable, "-m", "shoal", "bench", *options, *more], check=True)
    return json.loads((folder / "out.json").read_text())["tables"][0]


@pytest.mark.parametrize(
    ("suite", "ratio"),
    [
        ("workers", "tuned DDP / shoal multi-worker"),
        ("mesh", "FSDP2 / shoal mesh"),
        ("backend", "tuned DDP / tuned DDP on the shoal backend"),
    ],
)
def test_a_suite_compares_with_its_peer(tmp_path, suite, ratio):
    assert first_table(tmp_path, suite)["ratios"][ratio]["tiny"] > 0


def test_the_chart_shows_every_peer(tmp_path):
    for package in ("accelerate", "lightning_fabric", "matplotlib"):
        pytest.importorskip(package)
    peers = ["tuned DDP", "default DDP", "Accelerate", "Lightning Fabric", "one process"]
    table = first_table(tmp_path, "steps", f"--chart={tmp_path}/speed.svg")
    assert list(table["ratios"]) == [f"{peer} / shoal" for peer in peers]
    assert all(f">{peer}<" in (tmp_path / "speed.svg").read_text() for peer in peers)
