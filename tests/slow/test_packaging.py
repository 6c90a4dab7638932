"""The sdist and the wheel build, and every way to install gives a package that runs."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile

import pytest

from support.jobs import REPOSITORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the extension is built on Linux")

SOURCES = """
    benchmarks docs examples omnidist tests tools
    CONTRIBUTING.md MANIFEST.in Makefile README.md pyproject.toml setup.cfg setup.py
"""
TOUR = """
import gymnasium, torch
from mpi4py import MPI
from omnidist import Queue, dist_sum, get_rank, split
from omnidist.vector import ParallelVectorEnv

with split("both", key=-get_rank()):
    total = dist_sum(get_rank() + 1).item()
with Queue() as queue:
    queue.put(torch.ones(2) * get_rank())
    items = sorted(queue.get().sum().item() for _ in range(2)) if get_rank() == 0 else None
ranks = MPI.COMM_WORLD.gather(MPI.COMM_WORLD.allreduce([get_rank()]))
if ranks:
    envs = ParallelVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2, workers=1)
    envs.reset()
    print(total, items, ranks, MPI.get_vendor()[0], envs.step(envs.action_space.sample())[1])
"""
# Builds as if Python were free-threaded, and prints the stable ABI's tag, if any.
BUILD_FREE_THREADED = """
import setuptools, sys, sysconfig
from distutils.core import run_setup

sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
package = run_setup("setup.py", ["-q", "build_ext", "-b", sys.argv[1], "-t", sys.argv[1]])
print(package.get_command_obj("build_ext").get_finalized_command("bdist_wheel").py_limited_api)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Return a wheel, an sdist and a git URL, made from a clean copy of the sources."""
    folder = tmp_path_factory.mktemp("release")
    for name in SOURCES.split():
        if (source := REPOSITORY / name).is_dir():
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
        else:
            shutil.copy(source, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Release"]:
        run(*git, *arguments, cwd=folder)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder)  # the wheel from the sdist
    [wheel], [sdist] = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{folder.as_uri()}"}


def hasty_compiler(folder):
    """Return a compiler that does not optimise. That is slow, and the wheel's build covers it."""
    (path := folder / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    path.chmod(0o755)
    return str(path)


def install(folder, what, **variables):
    """Install into a new environment, which borrows torch but cannot see the checkout."""
    venv.create(folder)
    packages = sysconfig.get_path("purelib", vars={"base": folder})
    with open(os.path.join(packages, "borrowed.pth"), "w") as file:
        file.write("\n".join(site.getsitepackages()))
    python = folder / "bin" / "python"
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-I"]
    run(python, "-m", "pip", "install", *flags, what, cwd=folder, env=os.environ | variables)
    found = "import importlib.util as u; print(u.find_spec('omnidist').origin)"
    assert run(python, "-I", "-c", found).startswith(packages)
    return python


def tour(jobs, python, transport):
    """Run a job that uses a group, a queue, mpi4py and a vector, and return its standard error."""
    command = [python, "-I", "-m", "omnidist", "mpirun", "-n", 2, python, "-c", TOUR]
    result = jobs.start(command, {"OMNIDIST_TRANSPORT": transport}).finish()
    assert result.stdout == "3 [0.0, 2.0] [[0, 1], [0, 1]] omnidist [1. 1.]\n", result.stderr
    assert result.status == 0
    return result.stderr


def test_the_wheel_is_for_the_stable_abi_and_holds_only_the_package(release):
    assert release["wheel"].name.split("-")[2:4] == ["cp310", "abi3"]
    with zipfile.ZipFile(release["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    modules = {str(path.relative_to(REPOSITORY)) for path in REPOSITORY.glob("omnidist/**/*.py*")}
    expected = {name for name in modules if not name.endswith(".pyc")}
    expected |= {f"omnidist/compat/mpi/shim/{name}" for name in ("mpiexec", "mpirun")}
    assert names == expected | {"omnidist/py.typed", "omnidist/native/_native.abi3.so"}
    assert "omnidist/compat/mpi/shim/mpi4py/MPI.py" in names


def test_the_sdist_holds_what_its_tests_need(release):
    with tarfile.open(release["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {*SOURCES.split(), "tests/conftest.py", "tests/fixtures/checkpoint_v1.pt"} <= names


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_installed_package_runs_on_shared_memory(release, jobs, way):
    compiler = "no-such-compiler" if way == "wheel" else hasty_compiler(jobs.folder)
    python = install(jobs.folder / "venv", release[way], CC=compiler)
    assert tour(jobs, python, "shm") == ""
    assert not list(python.parent.glob("mpi*"))
    [shim] = python.parent.parent.glob("lib/*/site-packages/omnidist/compat/mpi/shim")
    assert os.access(shim / "mpirun", os.X_OK) and os.access(shim / "mpiexec", os.X_OK)


def test_without_a_compiler_it_runs_on_gloo_and_says_why(release, jobs):
    python = install(jobs.folder / "venv", release["sdist"], CC="no-such-compiler")
    [warning] = tour(jobs, python, "auto").splitlines()
    assert "using gloo" in warning and "C compiler" in warning


def test_nothing_in_the_c_extension_needs_a_python_as_new_as_its_headers(tmp_path):
    """From Python 3.12 on, Py_RETURN_NONE and its like take no reference, so none may be used."""
    macros = [f"Py_RETURN_{name}" for name in ("NONE", "TRUE", "FALSE", "NOTIMPLEMENTED")]
    marked = [f"#undef {macro}\n#define {macro} return borrowed_constant" for macro in macros]
    (tmp_path / "Python.h").write_text("\n".join(["#include_next <Python.h>", *marked]))
    (tmp_path / "probe.c").write_text("\n".join(['#include "bind/common.h"', *macros]))
    extension = REPOSITORY / "omnidist/native"
    folders = [f"-I{folder}" for folder in (tmp_path, extension, sysconfig.get_path("include"))]
    sources = [tmp_path / "probe.c", *extension.glob("*/*.c")]
    code = run("cc", "-E", "-DPy_LIMITED_API=0x030A0000", *folders, *sources)
    assert "Py_BuildValue" in code and "borrowed_constant" not in code
    # Built with the headers of 3.13, a format such as "y#" is a SystemError on older Pythons.
    assert not re.findall(r'(?:Py_BuildValue|PyArg_Parse|PyObject_Call)[^;"]*"[^;]*[a-z]#', code)


def test_for_free_threaded_python_the_c_extension_builds_without_the_stable_abi(tmp_path):
    env = os.environ | {"CC": hasty_compiler(tmp_path)}
    tag = run(sys.executable, "-c", BUILD_FREE_THREADED, tmp_path, cwd=REPOSITORY, env=env)
    [extension] = tmp_path.glob("omnidist/native/_native*")
    assert (tag, extension.name) == ("False\n", "_native" + sysconfig.get_config_var("EXT_SUFFIX"))
    code = "from _native import *; print(payload_length([b'ab']))"
    assert run(sys.executable, "-c", code, cwd=extension.parent) == "2\n"
