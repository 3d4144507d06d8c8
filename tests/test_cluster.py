"""Descriptions of clusters, as each platform writes them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster.discovery import configure_cluster, find_resolver
from shoal.cluster.host_lists import first_host_and_count
from shoal.cluster.ports import free_addresses, port_file
from shoal.cluster.resolvers import SimpleClusterResolver
from shoal.cluster.spec import Address, ClusterSpec
from shoal.cluster.task import AgentStore, PortFile, Task
from shoal.cluster.tf_config import read_tf_config, write_tf_config
from shoal.cluster.timeouts import heartbeat_timeout, startup_timeout

TWO = {"worker": ["a:1", "b:2"]}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 4, "MASTER_ADDR": "head", "MASTER_PORT": 29500}
SRUN = {"SLURM_PROCID": 2, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_NODELIST": "n[009-011],m5", "SLURM_JOB_ID": 7}
MPICH = {"PMI_RANK": 1, "PMI_SIZE": 3, "MPI_LOCALNRANKS": 3}


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def resolve(**variables):
    os.environ.clear()
    os.environ.update({k: v if isinstance(v, str) else json.dumps(v) for k, v in variables.items()})
    return find_resolver().task()


def document(cluster, job="worker", index=0, key="cluster"):
    return {key: cluster, "task": {"type": job, "index": index}}


def recorded(name):
    return json.loads((Path(__file__).parent / "conformance" / name).read_text())["cases"]


def facts(is_chief, num_workers, num_ps, id_in_cluster, global_id):
    return locals()


# Where TensorFlow's recorded result is a fault, by the case's position. None stands for an error.
RIGHT_ROLES = {
    # An evaluator uses up no global id.
    15: facts(False, 3, 2, None, 3),
    16: facts(False, 3, 2, None, 4),
    17: facts(False, 3, 2, 1, 1),
    18: facts(False, 3, 2, 2, 2),
    21: facts(True, 2, 0, 0, 0),
    22: facts(False, 2, 0, 1, 1),
    30: None,  # A negative index.
    39: facts(True, 1, 0, 0, 0),  # Several evaluators.
    40: facts(True, 2, 0, 0, 0),  # A master is the chief.
}


@pytest.mark.parametrize(("number", "case"), list(enumerate(recorded("cluster.json"))))
def test_roles_are_those_of_tensorflow(number, case):
    expected = RIGHT_ROLES.get(number, case.get("result"))
    if expected is None:
        with pytest.raises(ValueError, match=r"^TF_CONFIG: (task\.type|task\.index|cluster)"):
            resolve(TF_CONFIG=case["tf_config"])
    else:
        task = resolve(TF_CONFIG=case["tf_config"])
        assert {name: getattr(task, name) for name in expected} == expected


RIGHT_CONFIGURATIONS = {
    7: None,  # An index past the last host.
    8: {"num_workers": 2, "tf_config": document({"worker": ["127.0.0.1:2000", "127.0.0.1:2001"]}, index=1)},
    12: None,  # Servers alone.
}


@pytest.mark.parametrize(
    ("number", "case"), list(enumerate(c for c in recorded("factory.json") if c["function"] == "configure_cluster"))
)
def test_configure_cluster_is_that_of_tensorflow(number, case):
    if case["tf_config"] is not None:
        os.environ["TF_CONFIG"] = json.dumps(case["tf_config"])
    before = dict(os.environ)
    expected = RIGHT_CONFIGURATIONS.get(number, case.get("result"))
    if expected is None:
        with pytest.raises(ValueError, match=r"task_index|'worker'"):
            configure_cluster(**case["args"])
        assert os.environ == before
    else:
        assert configure_cluster(**case["args"]) == expected["num_workers"]
        assert json.loads(os.environ.get("TF_CONFIG", "null")) == expected["tf_config"]


def test_configure_cluster_counts_a_launchers_workers():
    resolve(**TORCHRUN)
    assert configure_cluster() == 4


def test_a_cluster_spec_answers_as_tensorflows_does():
    spec = ClusterSpec({"ps": {"2": "[::1]:3"}, "worker": ["a:1", "b:2"], "evaluator": []})
    assert (spec.jobs, spec.num_tasks("worker"), spec.task_indices("ps")) == (["worker", "ps"], 2, [2])
    assert (spec.task_address("ps", 2), spec.address("ps", 2)) == ("[::1]:3", Address("::1", 3))
    assert spec.job_tasks("ps") == [None, None, "[::1]:3"]
    assert spec.as_dict() == {"worker": ["a:1", "b:2"], "ps": {2: "[::1]:3"}}
    assert spec == ClusterSpec(spec) != ClusterSpec(TWO)
    assert spec
    assert not ClusterSpec({})
    with pytest.raises(ValueError, match="no task 0"):
        spec.task_address("ps", 0)


def test_the_trainers_meet_at_the_first_of_them():
    task = SimpleClusterResolver({**TWO, "chief": ["c:3"], "ps": ["d:4"]}, "worker", 1).task()
    assert (task.name, task.address, task.meeting_point) == ("worker 1", ("b", 2), ("c", 3))
    assert task.trainers == ("chief 0", "worker 0", "worker 1")
    assert read_tf_config(write_tf_config(task)) == task
    with pytest.raises(ValueError, match="task_id is missing"):
        SimpleClusterResolver(TWO, "worker")


@pytest.mark.parametrize(
    "written",
    [
        document({" Worker ": [" a:1", "b : 2\n"]}, "WORKER ", " 1 "),
        document({"worker": {"1": "b:2", "0": "a:1"}, "ps": None}, index=1.0),
        document({"worker": "a:1, b:2,"}, index="01"),
        document({"worker": ["grpc://a:1", "tcp://b:2"]}, index=1),
        {"Cluster": TWO, "Task": {"Type": "worker", "Index": 1, "trial": "3", "cloud": "x"}, "job": "{}"},
        "\N{BYTE ORDER MARK}" + json.dumps(document(TWO, index=1), indent=2).replace("\n", "\r\n"),
    ],
)
def test_untidy_descriptions_mean_the_same(written):
    assert resolve(TF_CONFIG=written) == Task(ClusterSpec(TWO), "worker", 1)


@pytest.mark.parametrize("written", ["[fe80::1%eth0]:80", "fe80::1%eth0:80"])
def test_ipv6_addresses(written):
    assert Address.parse(written) == ("fe80::1%eth0", 80)
    assert str(Address.parse(written)) == "[fe80::1%eth0]:80"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TF_CONFIG": "{'cluster': {}}"}, "TF_CONFIG: not valid JSON at character 1"),
        ({"TF_CONFIG": "[" * 100_000}, "nested too deeply"),
        ({"TF_CONFIG": []}, "the document is []: an object is expected"),
        ({"TF_CONFIG": TWO}, "cluster is missing, and 'worker' is not a known key"),
        ({"TF_CONFIG": {"cluster": TWO, "tasks": {}}}, "task is missing, and 'tasks' is not a known key"),
        ({"TF_CONFIG": {"cluster": ["a:1"]}}, "cluster is ['a:1']"),
        ({"TF_CONFIG": {"cluster": TWO, "task": {"index": 1}}}, "task.type is missing"),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"], "worker": ["b:1"]}}'}, "'worker' is given twice"),
        ({"TF_CONFIG": document({"chief": ["a:1"], "master": ["b:1"]})}, "cluster.master: the job 'chief' is given"),
        ({"TF_CONFIG": document({"worker": ["a:1", "b"]})}, "cluster.worker[1]: 'b' is not an address"),
        ({"TF_CONFIG": document({"worker": ["a:1", None]})}, "cluster.worker[1] is null"),
        ({"TF_CONFIG": document({"worker": ["a;b:1"]})}, "cluster.worker[0]: 'a;b:1' is not an address"),
        ({"TF_CONFIG": document({"worker": ["a:65536"]})}, "cluster.worker[0]: 'a:65536' has no valid port"),
        ({"TF_CONFIG": document({"worker": ["a:1", "a:1"]})}, "a:1 is also the address of cluster.worker[0]"),
        ({"TF_CONFIG": document({"worker": 2})}, "cluster.worker: 2 is not a list"),
        ({"TF_CONFIG": document(TWO, index=True)}, "task.index: True is not a whole number"),
        ({"TF_CONFIG": " " * 4_000_001}, "limit of 4 MB"),
        ({"TF_CONFIG": document({"worker": ["a:1"] * 100_001})}, "limit of 100,000"),
        ({"TF_CONFIG": document({"worker": {"999999999": "a:1"}})}, "limit of 100,000"),
        ({**TORCHRUN, "WORLD_SIZE": 10**12}, "WORLD_SIZE: 1,000,000,000,000 tasks are more than the limit"),
        ({**TORCHRUN, "RANK": 4}, "RANK is 4, and must be less than WORLD_SIZE"),
        ({**TORCHRUN, "MASTER_PORT": ""}, "MASTER_PORT is not set"),
        ({**SRUN, "SLURM_STEP_NODELIST": "n[1-99999999999]"}, "limit of 100,000"),
        ({**SRUN, "SLURM_STEP_NODELIST": "n" + "[1-9]" * 100_000}, "limit of 100,000"),
        ({**SRUN, "SLURM_STEP_NODELIST": "n[3-1]"}, "SLURM_STEP_NODELIST: '3-1' is not"),
        ({**SRUN, "SLURM_STEP_NODELIST": "n" * 100_000 + "[1"}, "is not a list of hosts"),
        ({**MPICH, "MPI_LOCALNRANKS": 2}, "Set MASTER_ADDR"),
        ({"SM_HOSTS": ["a", "b"], "SM_CURRENT_HOST": "c"}, "SM_CURRENT_HOST: 'c' is not one of SM_HOSTS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_description_names_the_field_at_fault(variables, message):
    with pytest.raises(ValueError, match=r"^[^\n]{,400}$") as raised:
        resolve(**variables)
    assert message in str(raised.value)


WORDS = st.sampled_from(["cluster", "sparseCluster", "task", "type", "index", "worker", "ps", "a:1", "b:2", "0"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
    max_leaves=6,
)


@given(st.sampled_from(["cluster", "sparseCluster"]), st.dictionaries(WORDS, JSON), WORDS | JSON, st.just(0) | JSON)
def test_any_document_is_read_or_refused_by_name(key, cluster, job, index):
    try:
        outcome = resolve(TF_CONFIG=document(cluster, job, index, key)).name
    except ValueError as error:
        outcome = str(error)
    assert outcome.startswith(("TF_CONFIG: ", "client", "worker", "ps"))


@pytest.mark.parametrize(
    ("cluster", "job", "index", "address"),
    [
        ({"worker": {"3": "b:2"}, "ps": ["c:2", "e:2"]}, "worker", 3, ("b", 2)),
        ({"worker": {"0": "b:2"}, "ps": None}, "worker", 0, ("b", 2)),
        ({"worker": {}, "ps": ["e:2"]}, "ps", 1, ("e", 2)),
        ({"worker": {}, "ps": None}, "chief", 0, None),
    ],
)
def test_a_dynamic_worker_knows_itself_and_never_trains_alone_by_mistake(cluster, job, index, address):
    task = resolve(TF_CONFIG=document(cluster, job, index, key="sparseCluster"))
    assert (task.type, task.index, task.address) == (job, index, address)
    with pytest.raises(ValueError, match="only a part of its cluster"):
        _ = task.trainers


def test_vertex_and_sagemaker():
    pools = {"workerpool0": ["c:3"], "workerpool1": ["a:1", "b:2"], "workerpool2": ["d:4"]}
    cluster = ClusterSpec({**TWO, "chief": ["c:3"], "ps": ["d:4"]})
    assert resolve(CLUSTER_SPEC=document(pools, "workerpool1", 1)) == Task(cluster, "worker", 1)
    assert resolve(CLUSTER_SPEC=document(pools, "workerpool3")) == Task(cluster, "evaluator", 0)
    task = resolve(SM_HOSTS=["algo-1", "algo-2"], SM_CURRENT_HOST="algo-2")
    assert (task.name, task.address, task.meeting_point) == ("worker 1", ("algo-2", 2222), ("algo-1", 2222))


def test_torchrun():
    task = resolve(**TORCHRUN)
    assert (task.name, task.num_workers, task.address, task.meeting_point) == ("worker 1", 4, None, ("head", 29500))


@pytest.mark.parametrize(("local_size", "spans_hosts"), [(4, False), (2, True)])
def test_only_on_one_host_can_torchruns_count_of_restarts_be_trusted(local_size, spans_hosts):
    variables = TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "True", "LOCAL_WORLD_SIZE": local_size}
    first, restarted = (resolve(**variables, TORCHELASTIC_RESTART_COUNT=count) for count in range(2))
    assert first.meeting_point == AgentStore(Address("head", 29500), first.meeting_point.key)
    assert (first.meeting_point == restarted.meeting_point) == first.spans_hosts == spans_hosts


def test_the_tasks_of_a_slurm_step_agree_on_a_meeting_point_of_their_own():
    meeting_point = resolve(**SRUN).meeting_point
    assert meeting_point.host == "n009"
    assert meeting_point == resolve(**SRUN | {"SLURM_PROCID": 0}).meeting_point
    assert meeting_point != resolve(**SRUN, SLURM_STEP_ID=1).meeting_point
    assert resolve(**SRUN, MASTER_PORT=5).meeting_point == ("n009", 5)
    assert isinstance(resolve(**SRUN | {"SLURM_STEP_NODELIST": "n1"}).meeting_point, PortFile)


def test_a_batch_script_that_forgot_srun_works_alone_and_says_so(caplog):
    assert resolve(SLURM_PROCID=0, SLURM_NTASKS=4, SLURM_JOB_NODELIST="n[1-4]") == Task(ClusterSpec({}))
    assert "srun did not start" in caplog.text


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [("n1", ("n1", 1)), ("n[009-011],m5", ("n009", 4)), ("r[2,4]-n[08-10,3].x, y", ("r2-n08.x", 9))],
)
def test_host_lists(hosts, expected):
    assert first_host_and_count(hosts) == expected


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        (SRUN | TORCHRUN, 4),
        (SRUN | MPICH, 3),
        (SRUN | {"PMI_RANK": 2, "PMI_SIZE": 5}, 8),
        (SRUN | {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 6, "OMPI_COMM_WORLD_LOCAL_SIZE": 6}, 6),
        (SRUN | TORCHRUN | {"TF_CONFIG": document(TWO)}, 2),
        (TORCHRUN | {"TF_CONFIG": document(TWO), "TORCHELASTIC_RUN_ID": "x"}, 4),
        (SRUN | {"TF_CONFIG": "{}"}, 8),
        ({"TF_CONFIG": " ", "RANK": 3}, 1),
    ],
)
def test_the_innermost_launcher_wins(variables, workers):
    assert resolve(**variables).num_workers == workers


def test_a_port_file_is_refused_where_others_could_write_it():
    directory = port_file("job").path.parent
    directory.chmod(0o777)
    with pytest.raises(PermissionError, match="only you"):
        port_file("job")


def test_free_addresses_can_be_bound_but_are_not_handed_out_again():
    addresses = free_addresses(300)
    assert len(set(addresses)) == 300
    with socket.create_server(addresses[0]) as server:
        assert server.getsockname() == addresses[0]


def test_timeouts():
    assert (heartbeat_timeout(), startup_timeout()) == (30, 600)
    os.environ.update(SHOAL_HEARTBEAT_TIMEOUT=" 1.5 ", SHOAL_STARTUP_TIMEOUT="nan")
    assert heartbeat_timeout() == 1.5
    with pytest.raises(ValueError, match="SHOAL_STARTUP_TIMEOUT='nan'"):
        startup_timeout()


def test_describing_a_cluster_does_not_load_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, shoal.cluster.discovery; sys.exit('torch' in sys.modules)"], check=True
    )
