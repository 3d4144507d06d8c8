"""The plugin from outside: pytest runs `samples/bodies.py`, and these tests read what it reports."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from shoal.testing import MultiProcessRunner

CLUSTER = "multi_worker_mirrored_2x1_cpu"
SERVERS = "parameter_server_strategy_1worker_2ps_cpu"
PLUGIN = ["-p", "shoal.testing.plugin"]


def run_pytest(folder, *options):
    """In a task, since one starts with PyTorch imported."""

    def main():
        del os.environ["TF_CONFIG"]
        os.chdir(folder)
        return pytest.main([*PLUGIN, "bodies.py", "--basetemp=temporary", *options])

    shutil.copy(Path(__file__).parent / "samples" / "bodies.py", folder)
    with MultiProcessRunner(main, {"chief": 1}, timeout=170) as runner:
        return runner.join()["chief 0"], runner.output("chief 0")


class Reports:
    def __init__(self, folder, *options):
        self.folder = folder
        self.status, self.shown = run_pytest(folder, "--junit-xml=report.xml", "-o", "junit_logging=all", *options)
        self.cases = {case.get("name"): case for case in ElementTree.parse(folder / "report.xml").iter("testcase")}

    def outcome(self, name):
        return next((part.tag for part in self.cases[name] if not part.tag.startswith("system")), "passed")

    def text(self, name):
        return "\n".join(self.cases[name].itertext())

    def outcomes(self):
        return {name.replace(CLUSTER, "2x1"): self.outcome(name) for name in self.cases}


OUTCOMES = {
    "test_passes[one-2x1]": "passed",
    "test_passes[two-2x1]": "passed",
    "test_skips[2x1]": "skipped",
    "test_fails_on_one_worker[2x1]": "failure",
    "test_skips_on_one_worker[2x1]": "skipped",
    "test_skips_on_one_worker_and_fails_on_another[2x1]": "failure",
    "test_hangs[2x1]": "failure",
    "test_crashes[2x1]": "failure",
    "test_is_expected_to_fail[2x1]": "skipped",
    "test_closes_its_strategy[2x1]": "passed",
    "test_closes_its_strategy[one_device_strategy]": "passed",
    "test_gets_another[2x1]": "passed",
    "test_gets_another[one_device_strategy]": "passed",
    f"test_runs_on_the_chief[{SERVERS}]": "passed",
    f"test_leaves_a_function_that_fails[{SERVERS}]": "failure",
    "test_takes_what_only_one_can_hold[this]": "passed",
    "test_takes_what_only_one_can_hold[that]": "passed",
    "test_cannot_start[unbuildable]": "failure",
    "test_needs_hardware[large]": "skipped",
    "test_needs_hardware[odd]": "skipped",
    "test_has_no_strategy": "passed",
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return Reports(tmp_path_factory.mktemp("project"))


def test_outcomes(reports):
    assert reports.outcomes() == OUTCOMES, reports.shown
    assert reports.status == pytest.ExitCode.TESTS_FAILED
    assert "FutureWarning: mind this" in reports.shown


def test_tasks_are_reused_and_share_a_folder_and_a_seed(reports):
    first, second = (
        re.findall(r"pid=(\d+) (folder=\S+ draw=\S+)", reports.text(f"test_passes[{shift}-{CLUSTER}]"))
        for shift in ("one", "two")
    )
    after_a_skip = re.findall(r"pid=(\d+) chief", reports.text(f"test_fails_on_one_worker[{CLUSTER}]"))
    assert list(dict(first)) == list(dict(second)) == after_a_skip
    assert first[0][0] != first[1][0]
    assert first[0][1] == first[1][1] != second[0][1] == second[1][1]
    assert not any(psutil.pid_exists(int(pid)) for pid in after_a_skip)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (
            f"test_fails_on_one_worker[{CLUSTER}]",
            [r"^worker 0: AssertionError", r">\s+assert is_chief", r"\(False \+ 40\) == 41", "logged", "chief=False"],
        ),
        (f"test_skips_on_one_worker[{CLUSTER}]", ["not on a worker"]),
        (f"test_skips_on_one_worker_and_fails_on_another[{CLUSTER}]", ["^chief 0: KeyError"]),
        (f"test_hangs[{CLUSTER}]", ["within 2 s", "Stacks of chief 0", "Stacks of worker 0", "in waits_for_ever"]),
        (f"test_crashes[{CLUSTER}]", ["^worker 0: Crash: worker 0 was killed by SIGABRT", "in test_crashes"]),
        (f"test_leaves_a_function_that_fails[{SERVERS}]", ["^chief 0: KeyError: 'scheduled'"]),
        ("test_cannot_start[unbuildable]", ["^worker 0: ZeroDivisionError"]),
        ("test_needs_hardware[large]", ["large needs 1000 GPUs, and this machine has"]),
        ("test_needs_hardware[odd]", ["odd needs a unicorn"]),
    ],
    ids=lambda value: value.partition("[")[0] if isinstance(value, str) else "",
)
def test_report_says_why(reports, name, parts):
    text = reports.text(name)
    assert [part for part in parts if not re.search(part, text)] == [], text


def test_session_fixtures_are_torn_down_in_every_process(reports):
    assert len(list(reports.folder.glob("released by *"))) == 3


def test_xdist_and_modules_that_cannot_be_imported_by_name(tmp_path):
    reports = Reports(tmp_path, "-n", "1", "--import-mode=importlib", "-k", "test_passes or test_crashes")
    assert sorted(reports.outcomes().values()) == ["failure", "passed", "passed"], reports.shown


@pytest.mark.slow
def test_outcomes_on_two_xdist_workers(tmp_path):
    reports = Reports(tmp_path, "-n", "2")
    assert reports.outcomes() == OUTCOMES, reports.shown


def test_option_narrows_a_run(tmp_path):
    _, shown = run_pytest(tmp_path, "--collect-only", "-q", "--strategies=one_device*, odd", "--strategies=LARGE")
    assert re.findall(r"::(test_.*)", shown) == [
        "test_closes_its_strategy[one_device_strategy]",
        "test_gets_another[one_device_strategy]",
        "test_needs_hardware[large]",
        "test_needs_hardware[odd]",
        "test_has_no_strategy",
    ]
    status, shown = run_pytest(tmp_path, "--strategies=unbiuldable")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "no strategy named 'unbiuldable'. Did you mean 'unbuildable'?" in shown


def test_unrelated_run_imports_no_torch(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test(request):\n"
        "    assert request.config.getoption('strategies') is None\n"
        "    assert not {'torch', 'numpy', 'pydantic'} & set(sys.modules)\n"
    )
    finished = subprocess.run([sys.executable, "-m", "pytest", *PLUGIN], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in finished.stdout, finished.stdout


def test_a_crowded_machine_ends_what_the_next_file_does_not_need(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import os, pathlib\nfrom shoal.testing import strategies\nlent = {}\n"
        "@strategies('one_device_strategy', 'mirrored_strategy_with_one_cpu')\n"
        "def test_local(strategy): lent[type(strategy).__name__] = strategy\n"
        f"@strategies('{CLUSTER}')\n"
        "def test_pool(strategy): pathlib.Path(f'{os.getpid()}.pid').touch()\n"
    )
    (tmp_path / "test_b.py").write_text(
        "import pathlib, psutil, pytest\nfrom shoal.testing import strategies\nfrom test_a import lent\n"
        "@strategies('one_device_strategy')\ndef test_later(strategy):\n"
        "    assert strategy is lent['OneDeviceStrategy']\n"
        "    pytest.raises(RuntimeError, lent['MirroredStrategy'].run, int).match('closed')\n"
        "    assert [psutil.pid_exists(int(path.stem)) for path in pathlib.Path().glob('*.pid')] == [False] * 2\n"
    )
    (tmp_path / "conftest.py").write_text("from shoal.testing import plugin\nplugin._CROWDED_FROM = 0\n")
    status, shown = run_pytest(tmp_path, "test_a.py", "test_b.py", "--deselect=bodies.py")
    assert (status, "4 passed" in shown) == (0, True), shown
