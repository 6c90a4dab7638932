"""The C extension builds without warnings, and its protocols pass the sanitizers."""

import platform
import subprocess
import sysconfig

import pytest

from support.jobs import REPOSITORY

EXTENSION = REPOSITORY / "omnidist/native"
COMPILE = ["cc", "-std=gnu11", "-Wall", "-Wextra", "-Werror", f"-I{EXTENSION}/core"]


def test_builds_without_warnings(tmp_path):
    python = [f"-I{sysconfig.get_path('include')}", "-DPy_LIMITED_API=0x030A0000"]
    command = [*COMPILE, *python, "-O2", "-c", *EXTENSION.glob("*/*.c")]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@pytest.mark.parametrize(
    ("name", "parts"), [("channel_threads", "collective reduce"), ("ring_threads", "ring slots")]
)
def test_protocol_with_threads_as_ranks(name, parts, sanitizer, tmp_path):
    program = tmp_path / name
    sources = [
        REPOSITORY / f"tests/stress/{name}.c",
        *(EXTENSION / f"core/{part}.c" for part in parts.split()),
    ]
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-pthread"]
    subprocess.run([*COMPILE, *flags, *sources, "-lm", "-o", program], check=True, timeout=120)
    for ranks in "2", "3", "8":
        # Older sanitizers cannot cope with the full address randomisation of recent Linux.
        command = ["setarch", platform.machine(), "-R", program, ranks, "600"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert (result.returncode, result.stderr) == (0, "")
