"""Checks a machine in under 8 minutes: the tests that need a GPU, then short benchmarks.

    make hardware
    python benchmarks/hardware.py --only collectives --cores 4 16

It needs no network, and builds the C extension with the Python that runs it. The report grows
after each step. A step whose package or hardware is missing is skipped; any other that does not
pass makes the status 1.
"""

# Import only the standard library: omnidist's own requirements may not be installed yet.
import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 450
GRACE_SECONDS = 5  # for a step that has timed out to print its stack
CORES = (2, 4, 8, 16)


class Benchmark(NamedTuple):
    """A script in this folder that prints its tables, and is run once for each number of cores.

    In `command`, {cores} is that number, {others} is one fewer, {out} is a scratch path, and {mpi}
    is `--mpi mpich`, or `--no-mpi` where MPICH is missing. `needs` names modules, "MPICH" or "a
    GPU". GPUs are hidden from a benchmark that does not need one, so that its figures are
    comparable with those of other machines.
    """

    command: str
    needs: tuple[str, ...] = ()
    cores: tuple[int, ...] = CORES
    seconds: float = 50  # at most, for each run


BENCHMARKS = [
    Benchmark("collectives.py --only calls --parallel {cores} --seconds 0.5 {mpi} --out {out}"),
    Benchmark("replicas.py --parallel {cores} --seconds 0.5"),
    Benchmark("messages.py --only actors --actors {others} --seconds 1 --no-mpi --out {out}"),
    Benchmark("messages.py --only trip --seconds 0.2 {mpi} --out {out}", cores=(2,)),
    Benchmark(
        "scaling.py --parallel {cores} --envs cheap --work per-rank --seconds 0 {mpi} --out {out}",
        ("gymnasium", "tqdm", "MPICH"),
    ),
    Benchmark(
        "vector.py --only steps --envs CartPole-v1:256 --by bare --rounds 7 --out {out}",
        ("gymnasium",),
    ),
    Benchmark("vector.py --only costs --rounds 5 --out {out}", ("gymnasium",), cores=(16,)),
]

# Prints the machine's facts. "cpus" lists the first hardware thread of every core, then the rest.
PROBE = """
import importlib.util, itertools, json, platform, sys, torch
from omnidist.system import cpus
from omnidist.native import _native  # Its build is optional, and so never fails.
threads = itertools.chain(*itertools.zip_longest(*cpus.group_by_core(cpus.allowed())))
print(json.dumps({
    "system": platform.platform(),
    "cpus": [cpu for cpu in threads if cpu is not None][: cpus.count_usable(hardware_threads=True)],
    "physical cores": cpus.count_usable(),
    "gpus": [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())],
    "modules": [name for name in sys.argv[1:] if importlib.util.find_spec(name)],
}))
"""
FOR_TESTS = "a GPU", "pytest", "pytest_timeout", "hypothesis"
FOR_BENCHMARKS = ("matplotlib",)


class Step(NamedTuple):
    name: str
    arguments: Sequence[str]  # for the Python interpreter
    seconds: float
    missing: Sequence[str] = ()  # Requirements that are absent. If any, the step is skipped.
    cpus: Sequence[int] = ()  # the CPUs to which the step is confined
    prints_markdown: bool = False
    hides_gpus: bool = False


class Runner:
    """Runs steps within one deadline, and rewrites the report before and after each."""

    def __init__(self, report: Path, seconds: float, env: dict[str, str], stretch: float = 1):
        self.has_failed = False
        self._report, self._env, self._stretch = report, env, stretch
        self._deadline = time.monotonic() + seconds * stretch
        self._rows: list[str] = []
        self._sections: list[str] = []

    def run(self, step: Step) -> str | None:
        """Return the step's standard output if it passes, and None otherwise."""
        start = time.monotonic()
        seconds = min(step.seconds * self._stretch, self._deadline - start - GRACE_SECONDS)
        if step.missing:
            self._record(step, f"skipped: needs {', '.join(step.missing)}")
            return None
        if seconds <= 0:
            self.has_failed = True
            self._record(step, "FAILED: no time was left for it")
            return None
        self._write(f"| {step.name} | running | |")
        status, stdout, stderr = self._execute(step, seconds)
        if status == 0:
            result = "passed"
            text = stdout if step.prints_markdown else _fenced(f"{stdout}\n{stderr}")
        else:
            self.has_failed = True
            why = f"stopped after {seconds:.0f} s" if status is None else f"status {status}"
            result, text = f"FAILED: {why}", _fenced(f"{stdout}\n{stderr}")
        if text:
            text = re.sub(r"(?m)^Wrote .*\n", "", text).replace("\n## ", "\n### ").strip()
            self._sections.append(f"## {step.name}\n\n{text}")
        self._record(step, result, f"{time.monotonic() - start:.0f}")
        return stdout if status == 0 else None

    def _execute(self, step: Step, seconds: float) -> tuple[int | None, str, str]:
        """Return the exit status (None after a time-out), standard output and standard error.

        The output goes to files, because a leftover child could keep a pipe open.
        """
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                [sys.executable, *step.arguments],
                cwd=ROOT,
                env=self._env | ({"CUDA_VISIBLE_DEVICES": ""} if step.hides_gpus else {}),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=(lambda: os.sched_setaffinity(0, step.cpus)) if step.cpus else None,
            )
            status = None
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(seconds)
            finally:
                _stop(process)
            stdout.seek(0)
            stderr.seek(0)
            texts = [file.read().decode(errors="replace") for file in (stdout, stderr)]
        return status, texts[0], texts[1]

    def _record(self, step: Step, result: str, seconds: str = "") -> None:
        self._rows.append(f"| {step.name} | {result} | {seconds} |")
        print(self._rows[-1], flush=True)
        self._write()

    def _write(self, *pending: str) -> None:
        table = ["| step | result | seconds |", "| --- | --- | --: |", *self._rows, *pending]
        text = "\n\n".join(["# omnidist on this machine", "\n".join(table), *self._sections])
        self._report.write_text(text + "\n", encoding="utf-8")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End a step's process group. SIGINT comes first, so that pytest prints its failures."""
    for number in signal.SIGINT, signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(GRACE_SECONDS)


def _fenced(text: str) -> str:
    return f"```\n{text.strip()}\n```" if text.strip() else ""


def gpu_tests(available: set[str]) -> Iterator[Step]:
    """Yield the steps that test CUDA. They name their files, as the others need more packages."""
    files = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"(?m)^from support\.gpus import|mark\.cuda\b", path.read_text("utf-8"))
    ]
    pytest = ["-m", "pytest", *files, "-m", "cuda", "-v", "--tb=short", "--timeout=70", "-k"]
    missing = [need for need in FOR_TESTS if need not in available]
    self_check = ["-m", "omnidist", "-n", "2", "--device", "cuda"]
    yield Step("CUDA self-check", self_check, 40, [] if "a GPU" in available else ["a GPU"])
    yield Step("CUDA tests", [*pytest, "not posing"], 150, missing)
    yield Step("CUDA tests of NCCL between two ranks on one GPU", [*pytest, "posing"], 80, missing)


def benchmarks(
    counts: Sequence[int], cpus: Sequence[int], available: set[str], scratch: Path
) -> Iterator[Step]:
    mpi = "--mpi mpich" if "MPICH" in available else "--no-mpi"
    for count in counts:
        for benchmark in BENCHMARKS:
            if count not in benchmark.cores:
                continue
            words = benchmark.command.replace("{mpi}", mpi).split()
            values = {"cores": count, "others": count - 1, "out": scratch / "out"}
            script, *flags = [word.format(**values) for word in words]
            missing = [need for need in FOR_BENCHMARKS + benchmark.needs if need not in available]
            missing += [f"{count} cores"] * (count > len(cpus))
            # The step's name is the script, and the parts that --only selects.
            name = benchmark.command.replace(".py", "").replace("--only ", "").partition(" --")[0]
            name += f" on {count} cores"
            if "{mpi}" in benchmark.command and "MPICH" not in available and not missing:
                name += ", without MPICH"
            arguments = [str(ROOT / "benchmarks" / script), *flags]
            step = Step(name, arguments, benchmark.seconds, missing, cpus[:count])
            yield step._replace(prints_markdown=True, hides_gpus="a GPU" not in benchmark.needs)


def check_machine(options: argparse.Namespace, scratch: Path) -> bool:
    """Run every step, and return whether none failed."""
    # Install with --prefix, since pip's --target would drop MPICH's libraries.
    prefix, wheels = str(scratch / "env"), sorted(map(str, options.wheels.resolve().glob("*.whl")))
    folders = sysconfig.get_paths(vars={"base": prefix, "platbase": prefix})
    has_own_mpich = any(Path(wheel).name.startswith("mpich-") for wheel in wheels)
    mpich = Path(folders["data"] if has_own_mpich else sys.prefix)
    path = filter(
        None, [str(ROOT), folders["purelib"], folders["platlib"], os.getenv("PYTHONPATH")]
    )
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # Hundreds of processes import the same modules.
        "MPICH_PREFIX": str(mpich),
    }
    runner = Runner(options.out / "report.md", TOTAL_SECONDS, env, options.stretch)

    pip = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--ignore-installed"]
    modules = {*FOR_TESTS, *FOR_BENCHMARKS, "mpi4py"}.union(*(each.needs for each in BENCHMARKS))
    set_up = [
        Step("install the wheels", [*pip, "--no-compile", "--prefix", prefix, *wheels], 60),
        Step("build", ["setup.py", "--quiet", "build_ext", "--inplace"], 90),
        Step("self-check", ["-m", "omnidist", "-n", "2"], 60),
        Step("machine", ["-c", PROBE, *sorted(modules)], 40),
    ]
    for step in set_up if wheels else set_up[1:]:
        if (output := runner.run(step)) is None:
            print("The other steps need this one. If it lacks a package, see `make wheels`.")
            return False
    facts = json.loads(output or "")
    available = set(facts["modules"])
    if facts["gpus"]:
        available.add("a GPU")
    if "mpi4py" in available and (mpich / "bin" / "mpiexec").exists():
        available.add("MPICH")

    timed = benchmarks(options.cores, facts["cpus"], available, scratch)
    for step in [*gpu_tests(available), *timed]:
        if re.search(options.only, step.name):
            runner.run(step)
    return not runner.has_failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "build" / "hardware", help="the folder for report.md")
    add("--wheels", type=Path, default=ROOT / "build" / "wheels", help="installed for this run")
    add("--cores", type=int, nargs="+", choices=CORES, default=CORES)
    add("--only", type=re.compile, default="", help="a pattern for the names of the steps to run")
    add("--stretch", type=float, default=1, help="multiplies the time limits, for a slow machine")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The running step must end too.
    with tempfile.TemporaryDirectory() as scratch:
        has_passed = check_machine(options, Path(scratch))
    print(f"{'No step' if has_passed else 'A step'} failed. See {options.out / 'report.md'}.")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
