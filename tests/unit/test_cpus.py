"""Counting and sharing CPUs, on machines that are described by a few files."""

import pytest

from omnidist.system import cpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Mock 64 cores of two threads each. Return a function that adds files to the machine."""
    monkeypatch.setattr(cpus, "allowed", lambda: list(range(128)))
    monkeypatch.setattr(cpus, "_ROOT", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write({siblings.format(cpu): f"{cpu % 64},{cpu % 64 + 64}" for cpu in range(128)})
    return write


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "400000 100000"},
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/cpu.max": "200000 50000",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "5:cpuset:/x\n3:cpu,cpuacct:/docker/unseen",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_quota_of_four_gives_two_ranks_two_threads_each(machine, files):
    machine(files)
    assert (cpus.count_usable(), cpus.thread_share(2)) == (4, 2)
    assert cpus.thread_share(8) == 1


def test_without_a_quota_the_physical_cores_are_counted(machine):
    machine(
        {
            "proc/self/cgroup": "1:cpu:/",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        }
    )
    assert (cpus.count_usable(), cpus.count_usable(True)) == (64, 128)
    assert cpus.thread_share(4) == 16
    assert cpus.thread_share(4, sharing_affinity=1) == 64  # already pinned


def test_the_users_own_thread_count_wins(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert cpus.thread_share(64) == 5


def test_portions_are_whole_cores_and_wrap_round_when_cores_are_few():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert [cpus.cpus_of_rank(cores, rank, 2) for rank in range(2)] == [[0, 4, 1, 5], [2, 6, 3, 7]]
    assert [cpus.cpus_of_rank(cores, rank, 5) for rank in range(5)] == [*cores, [0, 4]]
