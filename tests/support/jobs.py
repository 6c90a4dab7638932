"""Running whole jobs as a user would, and checking that they leave nothing behind."""

import ast
import contextlib
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import omnidist
from omnidist import torch_api

REPOSITORY = Path(__file__).parents[2]
TESTS = REPOSITORY / "tests"
FIXTURES = TESTS / "fixtures"

# Arguments that a launcher might take for its own, drop or expand.
AWKWARD = ["--n", "3", "--r", "--log", "--", "", "a b", "$$", "$local_rank", "é\n*"]

WITHOUT_TORCH = [name for name in omnidist.__all__ if name not in vars(torch_api)]
NEEDS_TORCH = re.compile(
    rf"import \*|\b(torch|{'|'.join(set(omnidist.__all__) - set(WITHOUT_TORCH))})\b"
)
TORCH_IMPORTS = "import torch; from omnidist import *\n"

# Every script starts with this. `report` prints one line that `Result.reports` reads back.
PRELUDE = f"""\
import json, os, signal, sys, time
import omnidist
from omnidist import {", ".join(WITHOUT_TORCH)}
def report(value):
    os.write(1, ("@" + json.dumps([get_rank(), value]) + "\\n").encode())
"""


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def reports(self):
        """The values that the ranks passed to `report`, in rank order."""
        lines = [json.loads(line[1:]) for line in self.stdout.splitlines() if line[:1] == "@"]
        return [value for _, value in sorted(lines, key=lambda line: line[0])]

    def succeeded(self):
        """Check that the job exited with status 0 and an empty stderr, and return its reports."""
        assert (self.status, self.stderr) == (0, ""), f"{self.stdout}\n{self.stderr}"
        return self.reports


class Running:
    """A started command. Its output goes to files, since a stray child could keep a pipe open."""

    def __init__(self, command, folder, **options):
        self._out, self._err = (Path(tempfile.mkstemp(dir=folder)[1]) for _ in range(2))
        with self._out.open("ab") as out, self._err.open("ab") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | options
            self.process = subprocess.Popen(command, **options)

    def so_far(self):
        return Result(self.process.poll(), self._out.read_text(), self._err.read_text())

    def wait_for_reports(self, count):
        def ready():
            result = self.so_far()
            assert len(result.reports) >= count or result.status is None, result
            return len(result.reports) >= count

        wait_until(ready, 90)
        return self.so_far().reports

    def find_rank(self, rank, attempt=0):
        try:
            return find_rank(self.process, rank, attempt)
        except (AssertionError, psutil.NoSuchProcess) as error:
            raise AssertionError(f"{error}: {self.so_far()}") from None

    def finish(self, timeout=120):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs: {self.so_far()}") from None
        return self.so_far()


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        # Not in pytest's folder, whose path leaves too little room for a socket's name.
        self.temporary = Path(tempfile.mkdtemp())
        self._tag = str(folder)

    def write(self, body, name="train.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE + with_torch_imports(textwrap.dedent(body)))
        return name

    def line_of(self, text, name="train.py"):
        """Return the location, such as "train.py:12", of the first line that contains `text`."""
        lines = (self.folder / name).read_text().splitlines()
        return f"{name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"

    def start(self, command, env=None, **options):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("OMNIDIST_") and name != "OMP_NUM_THREADS"
        }
        own = {"TMPDIR": str(self.temporary), "TEST_JOB": self._tag}
        options = {"cwd": self.folder, "env": inherited | own | (env or {})} | options
        return Running([str(part) for part in command], self.folder, **options)

    def start_script(self, body, *arguments, **options):
        return self.start([sys.executable, self.write(body), *arguments], **options)

    def run(self, body, *arguments, **options):
        return self.start_script(body, *arguments, **options).finish()

    def processes(self):
        """Return the live processes of this test's jobs, even those that have a new parent."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self._tag:
                    found.append(process)
        return found

    def litter(self):
        # torch's optimizers and its own torchrun each leave a folder, with or without omnidist.
        names = os.listdir(self.temporary)
        return [name for name in names if not name.startswith(("torchinductor_", "torchelastic_"))]

    def check_nothing_is_left(self):
        try:
            wait_until(lambda: not self.processes() and not self.litter(), 2)
        except AssertionError:
            left = self.processes()
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise AssertionError(f"left behind: {left} {self.litter()}") from None
        shutil.rmtree(self.temporary)


def with_torch_imports(script):
    """Import torch just above the first statement that needs it, which often spares the parent."""
    lines = script.splitlines(keepends=True)
    for statement in ast.parse(script).body:
        start = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])
        if NEEDS_TORCH.search("".join(lines[start - 1 : statement.end_lineno])):
            return "".join([*lines[: start - 1], TORCH_IMPORTS, *lines[start - 1 :]])
    return script


def importing_from(*folders):
    """Return a PYTHONPATH that lets a job import from `folders`. Pass `TESTS` for the helpers."""
    path = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)


def find_rank(parent, rank, attempt=0):
    """Return the rank's process, once `parent` has started it after `attempt` restarts."""

    def search():
        assert process.status() != psutil.STATUS_ZOMBIE, f"the job ended with no rank {rank}"
        for child in process.children():
            with contextlib.suppress(psutil.Error):
                env = child.environ()
                if (env.get("RANK"), env.get("TORCHELASTIC_RESTART_COUNT")) == wanted:
                    found.append(child)
        return found

    process, wanted, found = psutil.Process(parent.pid), (str(rank), str(attempt)), []
    wait_until(search, 60)
    return found[0]


def free_port():
    """Return a free port below the ephemeral range, whose ports another job could be given."""
    for port in random.SystemRandom().sample(range(15_000, 20_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


WITHOUT_EXTENSION = 'import sys; sys.modules["omnidist.native._native"] = None'


def customize(jobs, code):
    """Return a PYTHONPATH that makes every Python run `code` first."""
    (jobs.folder / "sitecustomize.py").write_text(code)
    return importing_from(jobs.folder)
