"""The `shoal` command, and the examples in the docs, each in a process of its own."""

import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import shoal
from shoal.cli.main import app

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=None):
    finished = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_demo_learns_the_same_under_any_strategy(tmp_path):
    (text := tmp_path / "[red]text.txt").write_text("The quick brown fox jumps over the lazy dog. Größe.\n" * 100)
    shown = [
        python("-m", "shoal", "demo", "--text", text, "--steps", 20, "--num_gpus", 0, *options)
        for options in (["--distribution-strategy", "off"], ["--all_reduce_alg", "hierarchical_copy", "--num-packs", 2])
    ]
    plain, mirrored = (float(re.search(r"Held-out loss: (\S+)", output)[1]) for output in shown)
    assert "MirroredStrategy(['cpu:0', 'cpu:1'])" in shown[1]
    assert mirrored == pytest.approx(plain, abs=0.01)
    assert mirrored < math.log(30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--distribution_strategy", "mirror"], "Did you mean 'mirrored'"),
        (["demo", "--num_gpus", "99"], "does not exist"),
        (["demo", "--text", str(ROOT / ".gitignore")], "1,000 are needed"),
        (["bench", "--workload", "huge"], "tiny, wide, cnn, lm, rec"),
        (["bench", "--chart", "speed.txt"], "must end in .svg"),
    ],
)
def test_bad_options(arguments, message):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_bench(tmp_path):
    options = "--suite", "all_reduce", "--rounds", 2, "--seconds", 0
    assert "Gloo / shoal" in python("-m", "shoal", "bench", *options, "--json", tmp_path / "out.json")
    times = json.loads((tmp_path / "out.json").read_text())["tables"][0]
    assert list(times["figures"])[:2] == ["shoal", "Gloo"]
    assert all(len(row["4 KB"]) == 2 for row in times["figures"].values())


def test_importing_shoal_does_not_import_torch():
    assert python("-c", "import shoal.cli.main, sys; print('torch' in sys.modules)") == "False\n"
    assert all(getattr(shoal, name).__doc__ for name in shoal.__all__)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_as_a_script(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert python("example.py", cwd=tmp_path).strip()


def test_the_api_reference_is_current_and_whole():
    page = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert page == (ROOT / "docs/api.md").read_text("utf-8"), "Run `make docs`."
    assert set(shoal.__all__) <= set(re.findall(r"^### `(\w+)", page, re.MULTILINE))


def test_links_in_the_docs_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], page.name


def test_module_that_trains_as_it_is_imported(tmp_path):
    (tmp_path / "train.py").write_text(
        "import shoal\nprint('imported')\nRATE = 3\ndef step(): return RATE\n"
        "strategy = shoal.MirroredStrategy(['cpu:0', 'cpu:1'])\nprint(strategy.local_results(strategy.run(step)))\n"
    )
    assert python("-c", "import train", cwd=tmp_path) == "imported\n(3, 3)\n"
