"""The benchmark's suites for clusters and meshes. Each checks by itself that it reaches plain PyTorch's numbers."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def first_table(folder, suite):
    options = f"--suite={suite}", "--workload=tiny", "--rounds=1", "--seconds=0", f"--json={folder}/out.json"
    subprocess.run([sys.executable, "-m", "shoal", "bench", *options], check=True)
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
