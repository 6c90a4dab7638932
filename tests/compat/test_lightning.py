"""SimpleCluster under real Lightning Fabric, and the helpers that need no Lightning."""

import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import omnidist
from omnidist.cluster import detect
from omnidist.cluster.roles import Role
from omnidist.runtime.process import process
from support.jobs import free_port

# Two ranks hold 1 and 2, so that the mean gradient of `weight * x` is 1.5.
FABRIC = """
    from lightning_fabric import Fabric
    from omnidist.compat.lightning import SimpleCluster

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[SimpleCluster()])
    fabric.launch()
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(net.weight, fabric.global_rank + 5)
    model = fabric.setup_module(net)
    fabric.backward(model(torch.tensor([fabric.global_rank + 1.0])).sum())
    place = [fabric.global_rank, fabric.local_rank, fabric.node_rank, fabric.world_size]
    report([place, net.weight.item(), net.weight.grad.item(), dist_sum(get_rank() + 1).item()])
    fabric.barrier()
"""
TRAINED = [[[rank, rank, 0, 2], 5, 1.5, 3] for rank in range(2)]

needs_fabric = pytest.mark.skipif(
    not importlib.util.find_spec("lightning_fabric"), reason="needs lightning-fabric"
)


def load(monkeypatch, bases):
    """Import a fresh copy of the module, as if only the packages in `bases` were installed."""
    for package in "lightning.fabric", "lightning_fabric":
        base = bases.get(package)
        module = base and SimpleNamespace(ClusterEnvironment=base)
        monkeypatch.setitem(sys.modules, f"{package}.plugins.environments", module)
    spec = importlib.util.find_spec("omnidist.compat.lightning")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def bare(monkeypatch):
    """The module without any Lightning, and an environment that is restored afterwards."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield load(monkeypatch, {})


@pytest.fixture
def placed(monkeypatch):
    """`placed(**variables)` returns the SimpleCluster of a rank with those launcher variables."""
    module = load(monkeypatch, {"lightning_fabric": type("Base", (), {})})

    def make(**env):
        monkeypatch.setattr(process, "identify", lambda: (Role.RANK, detect.detect(env)))
        return module.SimpleCluster()

    return make


@needs_fabric
def test_fabric_uses_the_group_that_fork_formed(jobs):
    result = jobs.run("\n    if fork(2):\n        sys.exit()" + FABRIC)
    assert (result.status, result.reports) == (0, TRAINED), result.stderr


@needs_fabric
def test_fabric_forms_the_group_under_mpirun(jobs):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("needs MPICH")
    script = jobs.write(FABRIC + "    shutdown()\n    torch.distributed.destroy_process_group()\n")
    env = {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    result = jobs.start([mpiexec, "-n", 2, sys.executable, script], env=env).finish()
    assert (result.status, result.reports) == (0, TRAINED), result.stderr


@pytest.mark.parametrize(
    "installed", [["lightning.fabric"], ["lightning.fabric", "lightning_fabric"]]
)
def test_the_cluster_is_a_cluster_environment_of_each_installed_package(monkeypatch, installed):
    bases = {name: type(name, (), {}) for name in installed}
    environment = load(monkeypatch, bases).SimpleCluster()
    assert all(isinstance(environment, base) for base in bases.values())


def test_without_lightning_the_cluster_says_what_to_install(bare):
    with pytest.raises(ImportError, match="lightning-fabric"):
        bare.SimpleCluster()


@pytest.mark.parametrize(("devices", "nodes", "local", "node"), [(1, 4, 0, 3), (2, 2, 1, 1)])
def test_what_the_launcher_left_unsaid_follows_lightnings_settings(
    placed, devices, nodes, local, node
):
    environment = placed(RANK="3", WORLD_SIZE="4", MASTER_ADDR="127.0.0.2", MASTER_PORT="1234")
    environment.validate_settings(num_devices=devices, num_nodes=nodes)
    environment.set_global_rank(0)
    environment.set_world_size(9)
    assert (environment.global_rank(), environment.world_size()) == (3, 4)
    assert (environment.local_rank(), environment.node_rank()) == (local, node)
    assert (environment.main_address, environment.main_port) == ("127.0.0.2", 1234)
    assert environment.detect()


def test_a_lone_process_meets_on_loopback(placed):
    environment = placed()
    environment.validate_settings(num_devices=1, num_nodes=1)
    assert environment.main_address == "127.0.0.1"
    assert environment.main_port == environment.main_port > 0
    assert not environment.detect()


def test_wrong_sizes_a_wrong_rank_and_a_missing_address_are_explained(placed):
    environment = placed(RANK="1", WORLD_SIZE="2", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    for devices, nodes in (3, 1), (1, 2):
        with pytest.raises(ValueError, match=f"devices={devices}.*2 rank"):
            environment.validate_settings(num_devices=devices, num_nodes=nodes)
    for name in "main_address", "main_port":
        with pytest.raises(omnidist.LaunchError, match="MASTER_ADDR"):
            getattr(placed(RANK="1", WORLD_SIZE="2"), name)
    with pytest.raises(omnidist.LaunchError, match="RANK=5"):
        placed(RANK="5", WORLD_SIZE="2")


def nccl_variables():
    return {name[5:]: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def test_debug_nccl(bare):
    os.environ["NCCL_DEBUG"] = "WARN"
    bare.debug_nccl()
    assert nccl_variables() == {"DEBUG": "INFO", "DEBUG_SUBSYS": "COLL"}


def test_auto_configure_nccl(bare, monkeypatch, tmp_path):
    monkeypatch.setattr(bare.processes, "LINUX", True)
    bare._ROUTES = tmp_path / "route"
    bare.auto_configure_nccl()
    assert nccl_variables() == {"IB_DISABLE": "1"}

    bare._ROUTES.write_text(
        "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"
        "docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0\n"
        "tun0 00000000 0100080A 0003 0 0 0 00000080 0 0 0\n"  # only half of all addresses
        "* 00000000 00000000 0201 0 0 1 00000000 0 0 0\n"  # unreachable
        "wlan0 00000000 0101A8C0 0003 0 0 1000 00000000 0 0 0\n"
        "eth1 00000000 0100000A 0003 0 0 200 00000000 0 0 0\n"
    )
    bare.auto_configure_nccl()
    assert nccl_variables() == {"IB_DISABLE": "1", "SOCKET_IFNAME": "eth1"}

    os.environ.update(NCCL_IB_DISABLE="0", NCCL_SOCKET_IFNAME="ib0")
    bare.auto_configure_nccl()
    assert nccl_variables() == {"IB_DISABLE": "0", "SOCKET_IFNAME": "ib0"}


def test_itrace(bare, capsys):
    @bare.itrace
    def take(items, at=-1):
        return items.pop(at)

    assert take(["a", "b"], at=0) == "a"
    with pytest.raises(IndexError):
        take([])
    assert take.__name__ == "take"
    assert capsys.readouterr().out.splitlines() == [
        "rank 0: take(['a', 'b'], at=0) -> 'a'",
        "rank 0: take([]) raised IndexError('pop from empty list')",
    ]
