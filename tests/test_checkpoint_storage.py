"""Checkpoints on storage: the format, clean-up, damage, interruptions and errors."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from checkpoints import recipe
from fsspec.implementations.local import LocalFileSystem
from plain import assert_same

import shoal
from shoal.checkpoint import background, directory, manifest


def counter(location, keep=3):
    """A checkpoint whose tensor and number both say which step it holds."""
    state = {}
    checkpoint = shoal.Checkpoint(shoal.get_strategy(), location, keep, state=state)

    def save(*steps):
        for step in steps:
            state.update(step=step, tensor=torch.full([20_000], step))
            checkpoint.save(step)
            checkpoint.wait()

    return checkpoint, save


def restored_step(location, step=None):
    step = shoal.Checkpoint(shoal.get_strategy(), location, state=(state := {})).restore(step)
    assert_same(state, {} if step is None else {"step": step, "tensor": torch.full([20_000], step)})
    return step


def folders(path):
    return sorted(child.name for child in path.iterdir())


@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
def test_every_released_format_opens(version, tmp_path):
    shutil.copytree(Path(recipe.__file__).with_name(f"version-{version}"), tmp_path, dirs_exist_ok=True)
    objects = recipe.build()
    assert shoal.Checkpoint(shoal.get_strategy(), tmp_path, **objects).restore() == 3
    recipe.check(objects)


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path, monkeypatch):
    _, save = counter(tmp_path)
    save(1)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "VERSION", 99)
        save(2)
    with pytest.raises(ValueError, match=r"000002-step-2 has version 99 .* Upgrade Shoal"):
        restored_step(tmp_path)


@pytest.mark.parametrize("name", ["not yet/there", "lr=[0.1]* é?", "memory"])
def test_any_location_works(name, tmp_path):
    location = f"memory://{tmp_path}" if name == "memory" else tmp_path / name
    assert restored_step(location) is None
    checkpoint, save = counter(location, keep=2)
    save(9, 10, 11)
    assert (checkpoint.steps(), restored_step(location), restored_step(location, 10)) == ([10, 11], 11, 10)


def test_a_file_is_not_taken_for_an_empty_directory(tmp_path):
    (tmp_path / "model.pt").touch()
    with pytest.raises(NotADirectoryError, match=r"model.pt is a file"):
        restored_step(tmp_path / "model.pt")


def test_no_name_leads_out_of_the_folder(tmp_path):
    with shoal.Checkpoint(shoal.get_strategy(), tmp_path / "run", **{"../../x": torch.ones(1)}) as checkpoint:
        checkpoint.save(1)
    assert {path.parent.name for path in tmp_path.rglob("*.safetensors")} == {"000001-step-1"}


def test_clean_up_keeps_the_last_steps_and_other_files(tmp_path):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "notes.txt").touch()
    counter(tmp_path)[1](1, 2, 3, 4, 4)
    assert folders(tmp_path) == ["000002-step-2", "000003-step-3", "000005-step-4", "notes.txt", "step-1"]


def test_a_job_that_goes_back_resumes_from_its_last_save(tmp_path):
    checkpoint, save = counter(tmp_path)
    save(10, 20, 30)
    checkpoint.restore(10)
    save(11, 12)
    assert (checkpoint.steps(), restored_step(tmp_path)) == ([30, 11, 12], 12)


def test_forgetting_to_restore_does_not_wipe_the_job_out(tmp_path, caplog):
    counter(tmp_path)[1](100, 200)
    checkpoint, save = counter(tmp_path, keep=1)
    save(1, 2)
    assert checkpoint.steps() == [100, 200, 2]
    assert "000002-step-200, which was not restored" in caplog.text


def test_clean_up_waits_for_a_reader(tmp_path):
    _, save = counter(tmp_path, keep=1)
    save(1)
    with counter(tmp_path)[0].reading() as stored:
        save(2, 3)
        assert restored_step(tmp_path, stored.step) == 1
    save(4)
    assert folders(tmp_path) == ["000004-step-4"]


def test_a_dead_readers_lease_runs_out(tmp_path):
    checkpoint, save = counter(tmp_path, keep=2)
    save(1, 2)
    (tmp_path / f"000001-step-1/read-until-{int(time.time()) - 1}-dead").touch()
    (tmp_path / f"000002-step-2/read-until-{int(time.time()) + 3600}-alive").touch()
    save(3, 4)
    assert checkpoint.steps() == [2, 3, 4]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-30] ^= 1
    path.write_bytes(data)


def claim_a_newer_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("state.safetensors", flip_a_bit, "does not match its checksum"),
        ("state.safetensors", lambda path: os.truncate(path, 99), "has 99 bytes instead of 160"),
        ("state.safetensors", Path.unlink, "is missing"),
        ("@random.safetensors", flip_a_bit, "does not match its checksum"),
        ("manifest.json", claim_a_newer_version, "does not match its checksum"),
        ("manifest.json", lambda path: path.write_text("[]"), "does not match its checksum"),
        ("manifest.json", lambda path: path.write_bytes(b"\xff" * 9), "is not JSON"),
        ("manifest.json", Path.unlink, "is missing"),
    ],
)
def test_damage_is_named_and_never_a_fresh_start(file, harm, message, tmp_path, caplog):
    counter(tmp_path)[1](1, 2)
    harm(tmp_path / "000002-step-2" / file)
    assert restored_step(tmp_path) == 1
    assert f"000002-step-2 is damaged: {file} {message}" in caplog.text
    with pytest.raises(RuntimeError, match="step-2 is damaged"):
        restored_step(tmp_path, 2)
    harm(tmp_path / "000001-step-1" / file)
    with pytest.raises(RuntimeError, match=r"(?s)step-2 is damaged.*step-1 is damaged.*To start afresh"):
        restored_step(tmp_path)


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    checkpoint, save = counter(tmp_path, keep=2)
    save(1, 2)
    flip_a_bit(tmp_path / "000002-step-2/state.safetensors")
    checkpoint.restore()
    save(3)
    assert checkpoint.steps() == [1, 2, 3]
    save(4)
    assert checkpoint.steps() == [3, 4]


def test_storage_that_does_not_answer_is_not_damage(tmp_path, monkeypatch):
    counter(tmp_path)[1](1, 2)
    real_open = LocalFileSystem._open

    def time_out(self, path, *args, **kwargs):
        if path.endswith("step-2/state.safetensors"):
            raise TimeoutError
        return real_open(self, path, *args, **kwargs)

    monkeypatch.setattr(LocalFileSystem, "_open", time_out)
    with pytest.raises(TimeoutError):
        restored_step(tmp_path)


def around_each_operation(patch, names, action):
    """Calls `action` before and after each of these operations on local files."""

    def wrapped(operation):
        def wrapper(*args, **kwargs):
            action()
            result = operation(*args, **kwargs)
            action()
            return result

        return wrapper

    for name in names:
        patch.setattr(LocalFileSystem, name, wrapped(getattr(LocalFileSystem, name)))


CHANGES = ["makedirs", "_open", "rm_file", "rmdir"]


def test_a_kill_at_any_point_leaves_a_whole_checkpoint(tmp_path, monkeypatch, caplog):
    (live := tmp_path / "live").mkdir()
    moments = []
    with monkeypatch.context() as patch:
        around_each_operation(
            patch, CHANGES, lambda: moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
        )
        counter(live, keep=1)[1](1, 2)
    steps = [restored_step(moment) for moment in moments]
    assert [step for step, _ in itertools.groupby(steps)] == [None, 1, 2]
    for moment in moments:
        counter(moment, keep=1)[1](3)
        assert len(folders(moment)) == 1
    assert not caplog.text


def test_a_reader_never_meets_a_half_removed_checkpoint(tmp_path, monkeypatch, caplog):
    """A whole save and its clean-up come between each two of the reader's operations in turn."""
    checkpoint, save = counter(tmp_path, keep=1)
    save(0)
    found = set()
    for moment in itertools.count(1):
        operations = itertools.count(1)
        with monkeypatch.context() as patch:
            around_each_operation(patch, ["ls", "_open"], lambda: next(operations) == moment and save(moment))  # noqa: B023
            step = restored_step(tmp_path)
        if next(operations) <= moment:
            break
        found.add(moment - step)
    assert found == {0, 1}
    assert checkpoint.steps()[-1] == moment - 1
    assert not caplog.text


def test_a_failed_write_is_logged_raised_once_and_leaves_nothing(tmp_path, monkeypatch, caplog):
    checkpoint, save = counter(tmp_path, keep=1)
    save(1)
    real_write = directory.Directory.write

    def write(self, folder, name, pieces):
        if (folder.step, name) == (2, "state.safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_write(self, folder, name, pieces)

    monkeypatch.setattr(directory.Directory, "write", write)
    checkpoint.save(2)
    assert (restored_step(tmp_path), folders(tmp_path)) == (1, ["000001-step-1"])
    assert "Step 2 could not be saved" in caplog.text
    with pytest.raises(OSError, match="Step 2 was not saved"):
        save(3)
    checkpoint.wait()
    assert restored_step(tmp_path) == 3
    assert not background._failures


def python(script, *arguments, command=(), **options):
    command = [*command, sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


SAVES_AND_EXITS = """
import atexit, sys, shoal, torch
atexit.register(print, "other exit hooks ran")
state = {}
checkpoint = shoal.Checkpoint(shoal.get_strategy(), sys.argv[1], keep=1, state=state)
print("restored", checkpoint.restore())
for step, size in enumerate(map(int, sys.argv[2:]), 1):
    state.update(step=step, tensor=torch.full([size], step))
    checkpoint.save(step)
"""


def test_a_write_that_fails_at_exit_fails_the_process(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))"
    finished = python(limit + SAVES_AND_EXITS, tmp_path, 20_000, 2_000_000)
    assert (finished.returncode, finished.stdout) == (1, "restored None\nother exit hooks ran\n")
    assert "Step 2 could not be saved" in finished.stderr
    assert (restored_step(tmp_path), folders(tmp_path)) == (1, ["000001-step-1"])


@pytest.mark.slow
def test_a_full_disk_leaves_earlier_checkpoints_intact(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    unshare = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    shell = 'mount -t tmpfs -o size=1m small disk && { "$@"; echo "status $?"; cp -r disk copy; }'
    finished = python(
        SAVES_AND_EXITS, disk, 20_000, 2_000_000, command=[*unshare, "sh", "-c", shell, "sh"], cwd=tmp_path
    )
    assert "status 1" in finished.stdout
    assert "No space left on device" in finished.stderr
    assert (restored_step(tmp_path / "copy"), folders(tmp_path / "copy")) == (1, ["000001-step-1"])


@pytest.mark.slow
def test_s3(tmp_path):
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    pytest.importorskip("s3fs")
    server = moto.ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    environment = {
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "*",
    }
    with pytest.MonkeyPatch.context() as patch:
        server.start()
        try:
            # A name, since resolving one needs a thread pool, which Python closes as it exits.
            environment["AWS_ENDPOINT_URL"] = endpoint = f"http://localhost:{server.get_host_and_port()[1]}"
            for name, value in (environment | {"FSSPEC_S3_ENDPOINT_URL": endpoint}).items():
                patch.setenv(name, value)
            s3 = boto3.session.Session().client("s3", endpoint_url=endpoint)
            s3.create_bucket(Bucket="bucket")
            first = python(SAVES_AND_EXITS, "s3://bucket/run", 20_000, 8_000_000)
            assert first.returncode == 0, first.stderr
            keys = [item["Key"] for item in s3.list_objects_v2(Bucket="bucket")["Contents"]]
            assert keys == [
                f"run/000002-step-2/{n}" for n in ("@random.safetensors", "manifest.json", "state.safetensors")
            ]
            s3.put_object(Bucket="bucket", Key="run/000003-step-3/manifest.json", Body=b"{")
            second = python(SAVES_AND_EXITS + "assert state['tensor'].sum() == 16_000_000", "s3://bucket/run")
            assert (second.returncode, second.stdout.splitlines()[0]) == (0, "restored 2"), second.stderr
            assert "s3://bucket/run/000003-step-3 is damaged" in second.stderr
        finally:
            server.stop()
