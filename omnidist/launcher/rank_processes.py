"""Starts the rank processes of one attempt at a job, polls their status, and signals them."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from omnidist.cluster.detect import JOB_VARIABLE, TORCHRUN_VARIABLE
from omnidist.cluster.placement import LONE, Placement
from omnidist.cluster.roles import OWNER_VARIABLE
from omnidist.cluster.run_id import RUN_ID_VARIABLE, new_run_id
from omnidist.control.supervisor_link import signal_log, sockets_folder
from omnidist.errors import LaunchError, name_ranks, print_to_stderr
from omnidist.launcher import logs, reaper
from omnidist.launcher.channel import Channel
from omnidist.launcher.children import Reaper, reap
from omnidist.launcher.notebook_output import NotebookOutput
from omnidist.launcher.rank_state import RankState
from omnidist.system import cpus, processes
from omnidist.system.limits import explain_lack_of_threads
from omnidist.system.signals import has_handler

_ROOM_BYTES = 64 << 10  # for each rank, in the job's folder: far more than bootstrap needs
_SAME_SIGNAL_SECONDS = 1
_KILLED_SECONDS = 10  # A killed process that has not exited by then is stuck in the kernel.


@dataclass(frozen=True)
class Job:
    """Describes what to run as ranks on this host."""

    command: Sequence[str]
    size: int  # on this host
    directory: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # added to this process's environment
    max_restarts: int = 0
    stdin: int | None = None  # as for Popen; by default the ranks share this process's stdin
    task: bytes = b""  # the pickled answer to a rank's question "task"
    notebook_output: bool = False  # Forward output to sys.stdout and sys.stderr, if replaced.
    node: Placement = LONE  # this process's place, if a launcher started one process per node
    elastic_run_id: str = field(default_factory=lambda: f"omnidist-{os.urandom(6).hex()}")
    run_id: str = field(default_factory=new_run_id)  # `run_dir` names its folders after this.
    log_dir: Path | None = None
    is_mpi: bool = False  # Ranks get MPICH's variables, and only rank 0 gets our stdin.
    is_torchrun: bool = False  # The one process is torchrun, which starts the ranks itself.
    pinned: Sequence[Sequence[int]] = ()  # the CPUs of each rank, if they are to be bound

    @property
    def ranks(self) -> range:
        """The world ranks that run on this host."""
        return range(self.node.rank * self.size, (self.node.rank + 1) * self.size)


class RankProcesses:
    """Owns the ranks' processes and the job's temporary folder. `close` ends and removes them."""

    def __init__(self, job: Job, attempt: int = 0):
        self.job = job
        self.folder = _make_folder(job)
        self.states: defaultdict[int, RankState] = defaultdict(RankState)
        self.leaving: list[int] = []  # the ranks that seem about to exit, in the order of reporting
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.statuses: dict[int, int] = {}  # as of the last `update`; negative for a signal
        self.signalled: set[int] = set()  # ranks that we have told to end
        with self._as_launch_error("the job cannot start"), contextlib.ExitStack() as on_error:
            on_error.callback(_remove, self.folder)
            self.channel = Channel(self.folder, {"statuses": self.statuses, "task": job.task})
            on_error.pop_all()
        self._attempt = attempt
        self._is_terminated = False
        self._marker = f"{JOB_VARIABLE}={self.folder}" if processes.LINUX else None
        self._reaper: Reaper | None = None
        self._notebook_outputs: dict[str, NotebookOutput] = {}
        self._forwarder: logs.LogForwarder | None = None
        self._signal_log_offsets: Counter[int] = Counter()  # by rank
        # By (rank, signal): how many of the signals that we sent the rank has not logged yet.
        self._sent_signals: Counter[tuple[int, int]] = Counter()
        self._outside_signals: dict[tuple[int, int], float] = {}  # when another sender's last came

    def start(self) -> None:
        for stream in "stdout", "stderr":
            if self.job.notebook_output and NotebookOutput.is_needed(stream):
                self._notebook_outputs[stream] = NotebookOutput(self.folder, stream)
        files = {stream: output.file.fileno() for stream, output in self._notebook_outputs.items()}
        terminals = [files.get("stdout"), files.get("stderr")]
        if log_dir := self.job.log_dir:
            paths = {rank: logs.make_log(log_dir, rank) for rank in self.job.ranks}
            for rank, path in paths.items():
                self.states[rank].log = path
            with self._as_launch_error("the logs cannot start"):
                self._forwarder = logs.LogForwarder(paths, terminals)
        shared = self._environment()
        # If we are killed, this keeps strangers from taking the channel's address.
        kept = [self.channel.listener.fileno()] if os.name == "posix" else []
        with self._as_launch_error("the job cannot start"):
            self._reaper = Reaper(self._marker, [self.folder, sockets_folder(self.folder)], kept)
        # If OpenMP pins the ranks, each needs its own cores, or all would take the first.
        pinned = self.job.pinned or (cpus.openmp_binding_variable() and cpus.shares(self.job.size))
        for local_rank, rank in enumerate(self.job.ranks):
            streams = self._forwarder.pipes[rank] if self._forwarder else terminals
            own = {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            stdin = self.job.stdin
            if self.job.is_mpi:
                own |= {"PMI_RANK": str(rank), "MPI_LOCALRANKID": str(local_rank)}
                stdin = subprocess.DEVNULL if rank else stdin
            cores = cpus.pinned_to(pinned[local_rank] if pinned else ())
            with self._as_launch_error(f"rank {rank} cannot start"), cores:
                self.processes[rank] = subprocess.Popen(
                    self.job.command,
                    stdin=stdin,
                    stdout=streams[0],
                    stderr=streams[-1],
                    cwd=self.job.directory,
                    env=shared | own,
                    start_new_session=True,  # so that Ctrl-C reaches only the parent
                )
            self._reaper.watch([process.pid for process in self.processes.values()])
        if self._forwarder:
            self._forwarder.close_pipes()
        if self.job.is_torchrun:  # It handles signals, so it gets them, and the grace period.
            self.states[0].is_ready = True

    def update(self, seconds: float = 0) -> None:
        """Wait this long for a report, then collect new statuses, signals, reports and output."""
        self.channel.wait(seconds)
        for rank, process in self.processes.items():
            if rank not in self.statuses and (code := _peek_exit_code(process)) is not None:
                self.statuses[rank] = code
            self._read_signals(rank)
        for rank, changes in self.channel.receive():  # last, since a rank reports before it exits
            self.states[rank].update(changes)
            if self.states[rank].is_leaving and rank not in self.leaving:
                self.leaving.append(rank)
            elif not self.states[rank].is_leaving and rank in self.leaving:
                self.leaving.remove(rank)
        self._forward_output()

    def running(self) -> list[int]:
        """Return the ranks that had not exited at the last `update`."""
        return [rank for rank in self.processes if rank not in self.statuses]

    def name(self, ranks: Sequence[int]) -> str:
        return "torchrun" if self.job.is_torchrun else name_ranks(ranks)

    def recently_signalled(self, number: int) -> set[int]:
        """Return the ranks that handled this signal from another sender in the last second."""
        since = time.monotonic() - _SAME_SIGNAL_SECONDS
        return {r for r in self.processes if self._outside_signals.get((r, number), since) > since}

    def has_handler(self, rank: int, number: int) -> bool | None:
        return has_handler(self._signal_target(rank), number) if processes.LINUX else None

    def forward_signal(self, number: int, ranks: Sequence[int]) -> list[int]:
        """Signal these ranks, and return those that may have a handler for the signal.

        A rank that has just received the signal from another sender is skipped: a scheduler signals
        every process, and a second signal would interrupt the handler of the first.
        """
        already_got = self.recently_signalled(number)
        handling = [
            r for r in ranks if r in already_got or self.has_handler(r, number) is not False
        ]
        for rank in ranks:
            self._outside_signals.pop((rank, number), None)
            # On Windows, Ctrl-C reaches every process of the console, and os.kill always kills.
            if rank not in already_got and (os.name == "posix" or number != signal.SIGINT):
                self.states[rank].unhandled_signals.pop(number, None)
                self._sent_signals[rank, number] += rank in handling
                pids = {self._signal_target(rank)}
                # Signal a shell around the rank too, so that it does not run its next line. But
                # spare it if the rank has a handler (except for SIGINT), or it would exit early.
                is_final = number == signal.SIGINT or rank not in handling
                if is_final and not self.states[rank].inner_launcher:
                    pids.add(self.processes[rank].pid)
                reaper.send_signal(pids, number)
        return handling

    def kill(self, ranks: Sequence[int]) -> None:
        self.signalled.update(ranks)
        reaper.kill(self._pids(ranks))
        deadline = time.monotonic() + _KILLED_SECONDS
        while alive := [rank for rank in ranks if rank not in self.statuses]:
            if time.monotonic() > deadline:
                print_to_stderr(
                    f"omnidist: {self.name(alive)} cannot exit, even after SIGKILL, and is left "
                    "behind. The usual cause is a network disk or a driver that hangs."
                )
                self.statuses |= dict.fromkeys(alive, -9)
            self.update(0.005)

    def kill_if_aborted(self) -> None:
        """If a rank has called Abort, kill all ranks before any can notice another's death."""
        states = self.states
        if aborts := [each for rank in self.running() if (each := states[rank].aborted)]:
            self.update()  # First collect statuses: a rank that died before the abort is the cause.
            # If another rank may have caused the abort, spare exiting ranks to see their statuses.
            spare_exiting = all(each.is_secondary for each in aborts)
            ranks = [
                rank
                for rank in self.running()
                if states[rank].aborted or not (spare_exiting and states[rank].is_about_to_exit)
            ]
            if os.name == "posix":
                reaper.send_signal(self._pids(ranks), signal.SIGSTOP)
            self.kill(ranks)

    def subprocesses_of(self, rank: int) -> list[int]:
        """Return the pids of the rank's subprocesses; outside Linux, its whole process group."""
        found = reaper.survivors([self.processes[rank].pid], self._marker and "")
        own = self._pids([rank])
        return [pid for pid in found if pid not in own]

    def signal_all(self, number: int) -> None:
        reaper.send_signal(self._survivors(), number)

    def terminate_all(self) -> None:
        """End the ranks and their subprocesses within a second, and forward their last output."""
        if self._is_terminated:
            return
        self.update()
        # After a success, a process that made its own session is meant to stay, like a server.
        is_success = not (self.running() or self.signalled or any(self.statuses.values()))
        if is_success and not self.job.is_torchrun:  # Only the marker finds its ranks' sessions.
            self._marker = self._marker and ""
        reaper.terminate(self._survivors)
        self._is_terminated = True
        if self._forwarder:
            self._forwarder.drain()
        # A killed rank has not drained a forwarder of its own, which holds a connection open.
        deadline = time.monotonic() + logs.DRAIN_SECONDS
        while (
            self.channel.has_open_connections() and not is_success and time.monotonic() < deadline
        ):
            self.update(0.02)
        self._forward_output()

    def add_to_log(self, rank: int, text: str) -> None:
        if log := self.states[rank].log:
            logs.append(log, text)

    def close(self) -> None:
        try:
            self.terminate_all()
        finally:
            for process in self.processes.values():
                reap(process)
            if self._forwarder:
                self._forwarder.close()
            self._forward_output()
            while self._notebook_outputs:
                self._notebook_outputs.popitem()[1].close()
            self.channel.close()
            _remove(self.folder)
            if self._reaper:  # last, so that it can still clean up if we are killed before this
                self._reaper.close()

    @contextlib.contextmanager
    def _as_launch_error(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LaunchError(f"{what}: {error}{explain_lack_of_threads(self.job.size)}") from None

    def _signal_target(self, rank: int) -> int:
        """Return the pid that should get the rank's signals. If the process that we started is a
        shell, or a script that waits for its own mpirun, it would not forward them to the rank."""
        state, leader = self.states[rank], self.processes[rank].pid
        for pid in filter(None, [state.inner_launcher, state.pid]):
            with contextlib.suppress(OSError):
                if os.name == "posix" and os.getsid(pid) == leader:  # else the pid was reused
                    return pid
        return leader

    def _pids(self, ranks: Sequence[int]) -> list[int]:
        """Return the pids that we started for these ranks, and then their signal targets."""
        leaders = [self.processes[rank].pid for rank in ranks]
        return list(dict.fromkeys([*leaders, *map(self._signal_target, ranks)]))

    def _forward_output(self) -> None:
        for output in self._notebook_outputs.values():
            output.forward()

    def _read_signals(self, rank: int) -> None:
        """Read the rank's log of received signals, and record those that we did not send."""
        with contextlib.suppress(OSError), open(signal_log(self.folder, rank), "rb") as log:
            log.seek(self._signal_log_offsets[rank])
            for number in log.read():
                self._signal_log_offsets[rank] += 1
                if self._sent_signals[rank, number]:
                    self._sent_signals[rank, number] -= 1
                else:
                    self._outside_signals[rank, number] = time.monotonic()

    def _survivors(self) -> list[int]:
        if self._marker is None:
            self.update()  # Reap first: a process group with a zombie would count as alive.
        return reaper.survivors([process.pid for process in self.processes.values()], self._marker)

    def _environment(self) -> dict[str, str]:
        """Return the ranks' environment, with torchrun's variables for other libraries to find."""
        job, node = self.job, self.job.node
        env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ}
        env.pop(OWNER_VARIABLE, None)
        if job.is_torchrun:
            env.setdefault("PET_LOG_DIR", str(self.folder))  # or it would leave a folder behind
        env["OMP_NUM_THREADS"] = env.get("OMP_NUM_THREADS") or str(cpus.thread_share(job.size))
        return env | {
            **(logs.UNBUFFERED if job.log_dir else {}),
            **job.env,
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(job.size * node.size)),
            "LOCAL_WORLD_SIZE": str(job.size),
            "GROUP_RANK": str(node.rank),
            "GROUP_WORLD_SIZE": str(node.size),
            "ROLE_NAME": "default",
            "MASTER_ADDR": node.address or processes.LOOPBACK,
            "MASTER_PORT": str(node.port or processes.free_port()),  # One host uses a file store.
            "TORCHELASTIC_RUN_ID": job.elastic_run_id,
            "TORCHELASTIC_RESTART_COUNT": str(self._attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            JOB_VARIABLE: str(self.folder),
            TORCHRUN_VARIABLE: "1" if job.is_torchrun else "",
            logs.TOKEN_VARIABLE: self._forwarder.token if self._forwarder else "",
            RUN_ID_VARIABLE: job.run_id,
        }


def _peek_exit_code(process: "subprocess.Popen[bytes]") -> int | None:
    """Return the exit code, or None if the process is running. On Linux it is left a zombie, so
    that its pid, by which we find its session, cannot be reused."""
    if not processes.LINUX:
        return process.poll()
    try:
        result = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        raise LaunchError(
            "the ranks' exit statuses are lost: this process ignores SIGCHLD, or reaps children "
            "that are not its own"
        ) from None
    if result is None:
        return None
    return result.si_status if result.si_code == os.CLD_EXITED else -result.si_status


def _make_folder(job: Job) -> Path:
    """Make the job's folder, with mode 0700, and check that there is room in it. A disk that fills
    up while the ranks join gives errors that name no cause."""
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix=f"{job.elastic_run_id}-")).absolute()
        sockets_folder(folder).mkdir(0o700)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_ROOM_BYTES * job.size))
        return folder
    except OSError as error:
        if folder:
            _remove(folder)
        raise LaunchError(
            f"The job needs a temporary folder, and cannot write in {tempfile.tempdir or 'any'} "
            f"({error.strerror}). Make room there, or set TMPDIR to another folder."
        ) from None


def _remove(folder: Path) -> None:
    for path in folder, sockets_folder(folder):
        shutil.rmtree(path, ignore_errors=True)
