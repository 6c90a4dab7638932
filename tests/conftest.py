"""The shared fixtures (pools of ranks, whole jobs), and which tests run, and in what order."""

import os
import re
import signal
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

import omnidist
from omnidist.runtime.process import process
from omnidist.testing import RankPool
from support.hosts import hosts  # noqa: F401 (a fixture)
from support.jobs import TESTS, WITHOUT_EXTENSION, Jobs, importing_from
from support.pools import pool_fixture, use_transport

pytest.register_assert_rewrite("support.checkpoints", "support.nccl")
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# NumPy's and torch's idle threads would spin, on cores that other tests need.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")
# A suite that runs in the background ignores Ctrl-C, and so would every job that a test starts.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# `--quick` leaves out these folders. It keeps to two pools, since each takes seconds to start.
NOT_QUICK_FOLDERS = [TESTS / name for name in ("jobs", "slow", "stress", "vector")]
QUICK_POOLS = ["shm-2", "shm-3"]
# These xdist groups run first because they are slow, though they start few jobs or none.
FIRST_GROUPS = ["pools", "gloo_pools", *QUICK_POOLS]
FIRST_GROUPS += ["test_benchmarks", "test_examples", "test_packaging"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that `make quick` runs")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would order the groups by their number of tests.


def pytest_ignore_collect(collection_path, config):
    if config.option.quick and collection_path in NOT_QUICK_FOLDERS:
        return True
    return None  # False would keep pytest from applying its own rules.


def case_of(item):
    """Return the id of a test's parameters, such as "shm-2-float32"."""
    return item.callspec.id if hasattr(item, "callspec") else ""


def is_quick(item):
    if "jobs" in item.fixturenames or item.get_closest_marker("slow"):
        return False
    return set(re.findall(r"(?:shm|gloo)-\d\b", case_of(item))) <= set(QUICK_POOLS)


def group_of(item):
    """Return a test's xdist group: one per set of pools, or else the test's file.

    Tests that use the same pools run in one xdist worker, so that few pools are started twice.
    """
    if "pools" not in item.fixturenames:
        return item.path.stem
    if item.config.option.quick:  # With no cases on gloo, the pools are divided by size.
        return next((name for name in QUICK_POOLS if name in case_of(item)), "pools")
    return "gloo_pools" if "gloo" in case_of(item).split("-") else "pools"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Apply `--quick`, and put the slow xdist groups first so that all workers end together."""
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    if hasattr(config, "workerinput"):
        job_counts = Counter(group_of(item) for item in items if "jobs" in item.fixturenames)
        order = [*FIRST_GROUPS, *dict(job_counts.most_common()), *map(group_of, items)]
        items.sort(key=lambda item: order.index(group_of(item)))


@pytest.fixture(scope="session")
def pools(pytestconfig, tmp_path_factory):
    """Return a function `pools(size, transport)`, which starts each pool once and reuses it.

    The transport "python-gloo" is gloo without the C extension, as on macOS and Windows.
    """
    started, site = {}, tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(WITHOUT_EXTENSION)

    def get(size, transport):
        if pytestconfig.option.quick and f"{transport}-{size}" not in QUICK_POOLS:
            pytest.skip(f"--quick starts only the pools {' and '.join(QUICK_POOLS)}")
        name = transport.removeprefix("python-")
        if (size, transport) not in started:
            env = {"OMNIDIST_TRANSPORT": "gloo" if name == "gloo" else "shm"}
            env |= importing_from(site) if name != transport else {}
            started[size, transport] = RankPool(size, env=env)
        pool = started[size, transport]
        assert set(pool.run(use_transport, name)) == {name if size > 1 else "lone"}
        return pool

    yield get
    for pool in started.values():
        pool.close()


PAIRS = [(2, "shm"), (2, "gloo")]
TRIOS = [(3, "shm"), (3, "gloo"), (3, "shm+gloo")]

pair = pool_fixture(*PAIRS)
any_pair = pool_fixture(*PAIRS, (2, "python-gloo"))
trio = pool_fixture(*TRIOS)
four = pool_fixture((4, "shm"), (4, "gloo"), (4, "shm+gloo"))
several = pool_fixture(*PAIRS, *TRIOS)
pool = pool_fixture((1, "lone"), (1, "shm"), (1, "gloo"), *PAIRS, *TRIOS)


@pytest.fixture(autouse=True)
def no_groups_are_left():
    """Close any groups that a test split off in pytest's own process.

    After a `split`, threads must enter a group before they communicate, which would affect later
    tests.
    """
    yield
    if process.last_split_id:
        omnidist.shutdown()


@pytest.fixture
def jobs(tmp_path):
    """Run scripts in `tmp_path`. Fail the test if one leaves a process or a temporary file."""
    runner = Jobs(tmp_path)
    yield runner
    runner.check_nothing_is_left()
