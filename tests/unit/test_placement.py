"""Reading a rank's placement from its launcher's variables.

The files in fixtures/slurm are what Slurm 22.05 really set.
"""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnidist.cluster import detect as detection
from omnidist.cluster import process_tree, slurm
from omnidist.cluster.placement import LONE, no_address_error
from omnidist.cluster.slurm import TaskKind, inspect_task
from omnidist.system.arguments import MAX_RANKS
from support.jobs import FIXTURES


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


def recorded(name):
    return variables((FIXTURES / "slurm" / f"{name}.env").read_text())


def detect(env, task=TaskKind.UNKNOWN, innermost=("", {})):
    with (
        mock.patch.object(slurm, "inspect_task", lambda pid: task),
        mock.patch.object(detection, "innermost_task", lambda pid: innermost),
    ):
        return detection.detect(env)


def where(placement):
    assert placement.problem is None
    fields = ("launcher", "rank", "size", "local_rank", "local_size", "node_rank")
    return tuple(getattr(placement, name) for name in fields)


RANK_AND_SIZE = variables("RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=1234")
TORCHRUN = RANK_AND_SIZE | variables(
    "RANK=3 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 TORCHELASTIC_RUN_ID=none"
)
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=3 OMPI_COMM_WORLD_NODE_RANK=1 PMIX_NAMESPACE=17"
)
MPICH = variables("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PMI_FD=9")
PALS = variables("PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2 PALS_APID=a-b")
PALS_ON_PMIX = variables("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_APID=a-b")
TRAINER = variables(
    "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=4 PET_MASTER_ADDR=pod-0 PET_MASTER_PORT=29500"
)
POD = TRAINER | variables("RANK=1 WORLD_SIZE=8 MASTER_ADDR=pod-0 MASTER_PORT=29500")
SRUN = recorded("srun-n2-task1")
SRUN_ON_NODES = SRUN | variables(
    "SLURM_PROCID=4 SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_GTIDS=4 SLURM_STEP_NUM_TASKS=5 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_STEP_NODELIST=gpu[07-08,11]"
)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (RANK_AND_SIZE, ("RANK and WORLD_SIZE", 1, 4, None, None, None)),
        (
            RANK_AND_SIZE | variables("LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NODE_RANK=1"),
            ("RANK and WORLD_SIZE", 1, 4, 0, 1, 1),
        ),
        (TORCHRUN, ("torchrun", 3, 4, 1, 2, 1)),
        (OPEN_MPI, ("mpirun", 1, 3, 1, 3, 0)),
        (MPICH, ("mpirun", 2, 4, 0, 2, None)),
        (PALS, ("mpirun", 3, 4, 1, 2, None)),
        (PALS_ON_PMIX | {"WORLD_SIZE": "4"}, ("mpirun", 3, 4, 1, 2, None)),
        (PALS_ON_PMIX | RANK_AND_SIZE, ("RANK and WORLD_SIZE", 1, 4, None, None, None)),
        (SRUN | PALS, ("srun", 1, 2, 1, 2, 0)),
        # `srun -w node3 -n1 : -w node[1-2] -n3`
        (recorded("srun-het-job-task0"), ("srun", 0, 4, 0, 1, 0)),
        (recorded("srun-het-job-task1"), ("srun", 1, 4, 0, 2, 1)),
        (recorded("srun-het-job-task3"), ("srun", 3, 4, 0, 1, 2)),
        (recorded("srun-het-step-task0") | {"MASTER_ADDR": "node3"}, ("srun", 0, 4, 0, 1, 0)),
        (recorded("srun-arbitrary-task1") | {"MASTER_ADDR": "node3"}, ("srun", 1, 3, 0, 1, 0)),
        (POD, ("Kubeflow", 1, 2, 0, 1, 1)),
        (TRAINER, ("Kubeflow", 1, 2, 0, 1, 1)),
        (SRUN_ON_NODES, ("srun", 4, 5, 0, 1, 2)),
        (SRUN | variables("PMI_RANK=1 PMI_SIZE=2"), ("srun", 1, 2, 1, 2, 0)),
        # The innermost launcher counts.
        (SRUN | TORCHRUN, ("torchrun", 3, 4, 1, 2, 1)),
        (POD | TORCHRUN, ("torchrun", 3, 4, 1, 2, 1)),
        (SRUN | MPICH, ("mpirun", 2, 4, 0, 2, None)),
        (POD | OPEN_MPI, ("mpirun", 1, 3, 1, 3, 0)),
        (recorded("sbatch") | OPEN_MPI, ("mpirun", 1, 3, 1, 3, 0)),
        (recorded("srun-n1") | RANK_AND_SIZE, ("RANK and WORLD_SIZE", 1, 4, None, None, None)),
        (SRUN | RANK_AND_SIZE | {"LOCAL_RANK": "1"}, ("RANK and WORLD_SIZE", 1, 4, 1, None, None)),
        # A batch script exported these once, for all of its tasks.
        (SRUN | variables("RANK=0 WORLD_SIZE=2"), ("srun", 1, 2, 1, 2, 0)),
    ],
)
def test_placements(env, expected):
    assert where(detect(env)) == expected


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"RANK": "1"},
        {"WORLD_SIZE": "4"},
        {"RANK": "", "WORLD_SIZE": ""},
        variables("MASTER_ADDR=head MASTER_PORT=1234 LOCAL_RANK=1"),
        variables("RANK=0 WORLD_SIZE=1"),
        variables("PMI_RANK=0 PMI_SIZE=2"),
        TORCHRUN | variables("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"),
        POD | variables("PET_NNODES=1 PET_NODE_RANK=0 RANK=0 WORLD_SIZE=4"),
        SRUN | {"SLURM_STEP_ID": str(0xFFFFFFFA)},
        SRUN | {"SLURM_STEP_ID": "-6"},
        *(
            env | {"OMNIDIST_LAUNCHER": "none"}
            for env in (RANK_AND_SIZE, TORCHRUN, SRUN, MPICH, POD)
        ),
        variables("OMNIDIST_LAUNCHER=none TORCHELASTIC_RUN_ID=old RANK=0 WORLD_SIZE=2"),
        variables("OMNIDIST_LAUNCHER=none TORCHELASTIC_RUN_ID=old RANK=7 WORLD_SIZE=x"),
        recorded("srun-pty") | PALS,
    ],
)
def test_lone_processes(env):
    assert detect(env) == LONE


@pytest.mark.parametrize(
    ("env", "problem"),
    [
        (RANK_AND_SIZE | {"RANK": "4"}, "RANK=4 does not fit WORLD_SIZE=4"),
        (RANK_AND_SIZE | {"WORLD_SIZE": "0"}, "RANK=1 does not fit WORLD_SIZE=0"),
        (RANK_AND_SIZE | {"RANK": "-1"}, "RANK must be a whole number, not '-1'"),
        (RANK_AND_SIZE | {"WORLD_SIZE": "1025"}, "at most 1024 ranks"),
        (RANK_AND_SIZE | {"MASTER_PORT": "65536"}, "MASTER_PORT must be a port"),
        (
            RANK_AND_SIZE | {"MASTER_PORT": "tcp://10.0.0.1:80"},
            "MASTER_PORT must be a whole number",
        ),
        (RANK_AND_SIZE | {"LOCAL_RANK": "4"}, "LOCAL_RANK=4 does not fit WORLD_SIZE=4"),
        (RANK_AND_SIZE | {"LOCAL_WORLD_SIZE": "5"}, "LOCAL_WORLD_SIZE=5 does not fit WORLD_SIZE=4"),
        (RANK_AND_SIZE | variables("LOCAL_RANK=2 LOCAL_WORLD_SIZE=2"), "LOCAL_RANK=2 does not fit"),
        (TORCHRUN | {"LOCAL_RANK": "2"}, "LOCAL_RANK=2 does not fit LOCAL_WORLD_SIZE=2"),
        (PALS_ON_PMIX, "PALS_RANKID=3, but PALS does not say how many ranks there are"),
        (recorded("srun-het-step-task0"), "Set MASTER_ADDR to node3"),
        (recorded("srun-arbitrary-task1"), "Rank 0 of this step is not on node1"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_RANK=(unset)"),
        (TRAINER | {"PET_NNODES": "1:4"}, "Start the script with torchrun"),
        ({"PET_NNODES": "2"}, "PET_NODE_RANK"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3"}, "does not fit SLURM_STEP_NUM_TASKS=2"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x"}, "no list of task counts"),
        ({"OMNIDIST_LAUNCHER": "mpi"}, "must be auto, slurm or none, not 'mpi'"),
    ],
)
def test_contradictions_are_explained(env, problem):
    placement = detect(env)
    assert problem in placement.problem
    assert (placement.rank, placement.size) == (0, 1)


@pytest.mark.parametrize(
    ("name", "task", "rank"),
    [
        ("srun-n2-task0", TaskKind.PIPED, 0),
        ("srun-n2-task1", TaskKind.PIPED, 1),
        ("srun-n2-task1", TaskKind.UNKNOWN, 1),
        ("srun-in-sbatch-task1", TaskKind.PIPED, 1),
        ("srun-in-pty-task1", TaskKind.PIPED, 1),
        ("srun-in-pty-task1", TaskKind.UNKNOWN, None),
        ("srun-pty", TaskKind.TERMINAL, None),
        ("srun-pty", TaskKind.UNKNOWN, None),
        ("srun-n1", TaskKind.PIPED, None),
        ("salloc", TaskKind.UNKNOWN, None),
        ("sbatch", TaskKind.BATCH, None),
        ("sbatch", TaskKind.UNKNOWN, None),
        ("sbatch-from-a-task", TaskKind.BATCH, None),
        ("sbatch-from-a-task", TaskKind.UNKNOWN, None),
    ],
)
def test_variables_recorded_from_slurm_give_the_right_placement(name, task, rank):
    placement = detect(recorded(name), task)
    assert placement == LONE if rank is None else where(placement) == ("srun", rank, 2, rank, 2, 0)


def test_a_batch_script_submitted_from_a_step_of_one_task_per_node_is_lone():
    env = recorded("sbatch-from-a-task") | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    assert detect(env, TaskKind.BATCH) == LONE
    assert detect(env, TaskKind.PIPED).one_per_node


def test_the_override_trusts_a_step_with_a_terminal():
    env = recorded("srun-pty") | {"OMNIDIST_LAUNCHER": "slurm"}
    assert where(detect(env, TaskKind.TERMINAL)) == ("srun", 0, 2, 0, 2, 0)


def test_a_process_that_slurm_did_not_start_is_unknown():
    assert {inspect_task(1), inspect_task(2**30)} == {TaskKind.UNKNOWN}


def test_the_tasks_of_a_step_agree_on_a_meeting_place_that_other_steps_avoid():
    first, second = (detect(recorded(f"srun-n2-task{rank}")) for rank in range(2))
    assert (first.address, first.port, first.job) == ("node1", second.port, second.job)
    for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"):
        other = detect(SRUN | {name: "9"})
        assert other.port != first.port and other.job != first.job
    assert detect(SRUN_ON_NODES).address == "gpu07"
    chosen = detect(SRUN_ON_NODES | variables("MASTER_ADDR=head MASTER_PORT=1234"))
    assert (chosen.address, chosen.port) == ("head", 1234)


def test_a_pod_knows_its_share_and_where_to_meet():
    pod = detect(TRAINER)
    assert (pod.one_per_node, pod.wanted_per_node) == (True, "4")
    assert (pod.address, pod.port) == ("pod-0", 29500)


def test_ranks_of_fork_stay_ranks_whatever_surrounds_them():
    ours = TORCHRUN | {"TORCHELASTIC_RUN_ID": "omnidist-1", detection.JOB_VARIABLE: "/omnidist-1-x"}
    placement = detect(SRUN | ours | {"OMNIDIST_LAUNCHER": "none"})
    assert (placement.launcher, placement.folder) == ("omnidist", "/omnidist-1-x")
    nested = detect(ours | {"TORCHELASTIC_RUN_ID": "none"})
    assert (nested.launcher, nested.folder) == ("torchrun", None)


def test_a_heterogeneous_job_meets_on_its_first_component_that_is_in_the_step():
    tasks = [recorded(f"srun-het-job-task{rank}") for rank in (0, 1, 3)]
    assert [detect(env).address for env in tasks] == ["node3"] * 3
    assert detect(tasks[2] | {"SLURM_STEP_NODELIST": "node[1-2]"}).address == "node1"


def test_a_rank_and_size_alone_are_enough_and_are_named_if_there_is_no_address():
    placement = detect(variables("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"))
    assert where(placement) == ("mpirun", 1, 2, None, None, None)
    assert "OMPI_COMM_WORLD_RANK=1 and OMPI_COMM_WORLD_SIZE=2" in str(no_address_error(placement))


def test_the_master_pod_of_an_old_operator_is_reached_by_its_name():
    env = RANK_AND_SIZE | variables("RANK=0 MASTER_ADDR=localhost KUBERNETES_SERVICE_HOST=cluster")
    assert detect(env | {"HOSTNAME": "ppo-master-0"}).address == "ppo-master-0"
    assert detect(env | {"HOSTNAME": "notebook-0"}).address == "localhost"


FORK = TORCHRUN | {"TORCHELASTIC_RUN_ID": "omnidist-1", detection.JOB_VARIABLE: "/omnidist-1-x"}
PASS_ON = [
    (process_tree.SRUN, SRUN_ON_NODES),
    (process_tree.OPEN_MPI, OPEN_MPI),
    (process_tree.HYDRA, MPICH),
]


@pytest.mark.parametrize(("launcher", "inner"), PASS_ON)
@pytest.mark.parametrize("outer", [TORCHRUN, FORK, SRUN, OPEN_MPI, MPICH])
def test_the_inner_launcher_counts_though_it_passes_the_outer_ones_variables_on(
    outer, launcher, inner
):
    task = outer | inner
    found, expected = detect(task, innermost=(launcher, task)), detect(inner)
    assert (where(found), found.port, found.folder) == (where(expected), expected.port, None)
    assert launcher != process_tree.SRUN or found.address == "gpu07"
    below = task | TORCHRUN | {"TORCHELASTIC_ERROR_FILE": "/new"}  # with the same run id
    assert detect(below, innermost=(launcher, task)).launcher == "torchrun"


def test_what_was_exported_does_not_mislead_the_next_job_nor_replace_the_users():
    env = dict(SRUN)
    detection.export(env, {"MASTER_ADDR": "node1", "LOCAL_RANK": "1"})
    assert (env["MASTER_ADDR"], env["LOCAL_RANK"]) == ("node1", "1")
    assert detect(env | SRUN_ON_NODES).address == "gpu07"
    env["MASTER_ADDR"] = "head"
    detection.unset_stale_variables(env)
    detection.export(env, {"MASTER_ADDR": "gpu07", "LOCAL_RANK": "0"})
    assert (detect(env).address, env["LOCAL_RANK"]) == ("head", "0")


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("", ""),
        ("a,b[1-2]", "a b1 b2"),
        ("lx[9,18,32-33]", "lx9 lx18 lx32 lx33"),
        ("linux[0099-0100]", "linux0099 linux0100"),
        ("r[0-1]_b[07,09],login", "r0_b07 r0_b09 r1_b07 r1_b09 login"),
        ("gpu-[3-4].example.org", "gpu-3.example.org gpu-4.example.org"),
    ],
)
def test_host_names(nodes, names):
    assert list(slurm.host_names(nodes)) == names.split()


WHOLE = [RANK_AND_SIZE, TORCHRUN, OPEN_MPI, MPICH, POD, SRUN, SRUN_ON_NODES, PALS, PALS_ON_PMIX]
WHOLE.append(recorded("srun-het-job-task1"))
ODD = ["", " ", "0", "1", "2", "-1", "1:2", "2(x2)", "x", "²", "9" * 5000]


@pytest.mark.parametrize("env", WHOLE)
def test_no_single_odd_value_raises_or_gives_an_impossible_placement(env):
    for name in env:
        for value in ODD:
            check_is_possible(detect(env | {name: value}))


@given(st.lists(st.sampled_from(WHOLE), max_size=4), st.randoms(use_true_random=True))
def test_no_mixture_of_launchers_raises_or_gives_an_impossible_placement(layers, random):
    env = {name: text for env in layers for name, text in env.items() if random.random() < 0.9}
    check_is_possible(detect(env))


def check_is_possible(placement):
    assert 0 <= placement.rank < placement.size <= MAX_RANKS
    assert (placement.local_rank or 0) < (placement.local_size or placement.size) <= placement.size
