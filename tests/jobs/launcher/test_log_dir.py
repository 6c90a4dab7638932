"""`log_dir`, `run_dir` across restarts, and the recipes of docs/logging.md."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import omnidist
from omnidist.cluster.placement import Placement
from omnidist.launcher.log_forwarder import request_to_move, write
from omnidist.launcher.logs import LogForwarder
from omnidist.launcher.rank_processes import Job
from omnidist.launcher.supervisor import run_job
from support.jobs import REPOSITORY, free_port, wait_until

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, or glibc")


def blocks(language):
    page = (REPOSITORY / "docs/logging.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def lines_of(rank, text):
    return re.findall(rf"^\[rank {rank}\] (.*)", text, re.MULTILINE)


class FakeRanks:
    """Two ranks, played by the test, that print through a real log forwarder to files."""

    def __init__(self, folder, stdout=None, is_one=False):
        self.logs = {rank: folder / f"rank{rank}.log" for rank in range(2)}
        self.out, self.err = folder / "out", folder / "err"
        with self.out.open("ab") as out, self.err.open("ab") as err:
            terminals = [stdout or out.fileno(), (out if is_one else err).fileno()]
            self.forwarder = LogForwarder(self.logs, terminals)

    def print(self, rank, data, stream=0):
        write(self.forwarder.pipes[rank][stream], data)

    def print_and_see(self, rank, data):
        before = self.out.stat().st_size
        self.print(rank, data)
        wait_until(lambda: self.out.stat().st_size > before, 60)

    def process(self):
        [found] = [
            each
            for each in psutil.process_iter(["cmdline"])
            if self.forwarder.token in (each.info["cmdline"] or ())
        ]
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.forwarder.drain()


def test_unfinished_lines_show_and_stay_apart(tmp_path):
    with FakeRanks(tmp_path) as ranks:
        for rank, data in [
            (0, b"name? "),
            (0, b"Ada"),
            (1, b"\xff\xfe\0 caf\xc3\xa9\r\n\n"),
            (0, b"\nnext\n"),
            (0, b"\r10%"),
            (1, b"\r20%"),
            (0, b"\r30%\r"),
            (0, b"40%"),
        ]:
            ranks.print_and_see(rank, data)
        ranks.print(1, b"last line", stream=1)
    assert ranks.out.read_bytes() == (
        b"[rank 0] name? Ada\n[rank 1] \xff\xfe\0 caf\xc3\xa9\r\n[rank 1] \n[rank 0] next\n"
        b"\r[rank 0] 10%\r[rank 1] 20%\r[rank 0] 30%\r[rank 0] 40%\n"
    )
    assert ranks.err.read_bytes() == b"[rank 1] last line\n"
    assert ranks.logs[0].read_bytes() == b"name? Ada\nnext\n\r10%\r30%\r40%"
    assert ranks.logs[1].read_bytes() == b"\xff\xfe\0 caf\xc3\xa9\r\n\n\r20%last line"


def test_an_endless_line_takes_little_memory_and_signals_do_no_harm(tmp_path):
    with FakeRanks(tmp_path) as ranks:
        forwarder = ranks.process()
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1:
            forwarder.send_signal(number)
        before = most = forwarder.memory_info().rss
        for _ in range(48):
            ranks.print(0, b"x" * (1 << 20))
            most = max(most, forwarder.memory_info().rss)
    assert most - before < 24 << 20
    assert ranks.logs[0].stat().st_size == 48 << 20 == ranks.out.stat().st_size - len("[rank 0] \n")
    for path in ranks.out, ranks.logs[0]:
        path.unlink()


def test_one_terminal_keeps_the_order_and_a_log_moves_between_two_lines(tmp_path):
    with FakeRanks(tmp_path, is_one=True) as ranks:
        move = request_to_move(ranks.forwarder.token, tmp_path / "new: log")
        for index, data in enumerate([b"a\n", b"b\n", b"c\n", move, b"d\n"]):
            ranks.print(0, data, stream=-(index % 2))
    assert lines_of(0, ranks.out.read_text()) == list("abcd")
    assert (ranks.logs[0].read_text(), (tmp_path / "new: log").read_text()) == ("a\nb\nc\n", "d\n")


@needs_linux
def test_a_closed_terminal_and_a_full_disk_are_said_once_and_stop_nothing(tmp_path):
    (tmp_path / "rank1.log").symlink_to("/dev/full")
    head, pipe = os.pipe()
    os.close(head)
    with FakeRanks(tmp_path, stdout=pipe) as ranks:
        os.close(pipe)
        for rank in 0, 1:
            ranks.print(rank, b"0123456789\n" * 20_000)  # more than a pipe holds
        ranks.print(1, b"still here\n", stream=1)
    said, log = ranks.err.read_text(), ranks.logs[0].read_text()
    assert said.count("cannot write to stdout (Broken pipe)") == log.count("Broken pipe") == 1
    assert said.count("rank1.log (No space left on device)") == 1
    assert lines_of(1, said) == ["still here"]
    assert re.sub("omnidist.*\n", "", log) == "0123456789\n" * 20_000


def test_a_bad_log_dir_is_refused_before_any_rank_starts(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "taken/rank1.log").mkdir(parents=True)
    for log_dir, error, text in [
        (True, TypeError, "log_dir must be a str or a Path"),
        ("", ValueError, "log_dir must name a folder"),
        (tmp_path / "file", omnidist.LaunchError, "rank0.log cannot be written .a file is in"),
        (tmp_path / "taken", omnidist.LaunchError, "rank1.log cannot be written .Is a directory"),
    ]:
        with pytest.raises(error, match=text):
            omnidist.launch((tmp_path / "started").touch, 2, log_dir=log_dir)
        with pytest.raises(error, match=text):
            omnidist.fork(2, manual_args=["missing.py"], log_dir=log_dir)
        assert omnidist.is_master()  # No rank has run.
    assert not (tmp_path / "started").exists()


RESTARTS = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    folders = [run_dir(), run_dir()]
    with alone():
        folders.append(run_dir())
    sys.stdout.write(f"folders {' '.join(folder.name for folder in folders)}\\n")
    ctypes.CDLL(None).printf(b"printf %d\\n", attempt)
    barrier()
    if get_rank() == 1:
        if attempt == 0:
            os.write(2, b"last line")
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("boom")
    barrier()
"""


def check_restarts(folder, result, logs):
    texts = [(logs / f"rank{rank}.log").read_text() for rank in range(2)]
    folders = []
    for rank, text in enumerate(texts):
        first, again = re.findall("folders (.*)", text)
        assert first == again and re.findall(r"printf (\d)", text) == ["0", "1"]
        folders.append(first.split())
        assert result.stdout.count(f"[rank {rank}] folders {first}") == 2
    assert folders[0][:2] == folders[1][:2] and "last line" not in result.stdout
    assert "[rank 1] last line" in result.stderr and "last line" in texts[1]
    assert 'raise ValueError("boom")' in texts[1] and "ValueError: boom" not in texts[0]
    assert {*folders[0], *folders[1]} == set(os.listdir(folder / "runs")) - {logs.name}
    assert len({*folders[0], *folders[1]}) == 4
    return texts


@needs_linux
def test_fork_logs_everything_and_a_restart_appends_and_gets_its_folders(jobs):
    before = """
    import ctypes
    print("before fork")
    logs = run_dir()
    if fork(2, max_restarts=1, log_dir=logs):
        sys.exit()
    print("logs", logs)
    """
    result = jobs.run(before + RESTARTS)
    [logs] = {path.parent for path in jobs.folder.glob("runs/*/*.log")}
    first, second = check_restarts(jobs.folder, result, logs)
    assert first.startswith(f"before fork\nlogs {logs}\n") and first.count(f"logs {logs}\n") == 2
    assert first.endswith("omnidist: the job ended because rank 1 failed.\n")
    assert re.search(r"last line\n.*killed by SIGKILL.*\n.*again \(1 of 1\).\nbefore fork", second)
    assert result.stderr.startswith("[rank 1] last line\nomnidist: rank 1 was killed")
    assert result.status == 1 and result.stderr.endswith("ValueError: boom\n")


@needs_linux
def test_under_torchrun_a_restart_appends_to_the_logs_and_gets_its_folders(jobs):
    script = jobs.write("\n    import ctypes\n    fork(2, log_dir='logs')" + RESTARTS)
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    job = jobs.start([*torchrun, *options, script])
    assert job.finish().status == 1
    wait_until(lambda: not jobs.processes(), 60)
    check_restarts(jobs.folder, job.so_far(), jobs.folder / "logs")


def test_a_lone_process_logs_too_and_a_server_that_it_leaves_can_still_print(jobs):
    result = jobs.run(
        """
        import subprocess
        print("early")
        fork(1, log_dir="logs")
        print("late")
        # Imitate a spawned worker that imports the script, without the wait for torch.
        if not os.fork():
            import multiprocessing
            multiprocessing.current_process()._inheriting = True
            try:
                fork(1, log_dir="logs")
                print("worker")
            finally:
                os._exit(0)
        os.wait()
        server = "import sys; open('go').read(); print('from the server')"
        os.mkfifo("go")
        subprocess.Popen([sys.executable, "-c", server], start_new_session=True)
        raise ValueError("boom")
        """
    )
    log = jobs.folder / "logs/rank0.log"
    text = log.read_text()
    (jobs.folder / "go").write_text("")
    assert (result.status, result.stdout) == (1, "early\n[rank 0] late\n[rank 0] worker\n")
    assert text.startswith("late\nworker\nTraceback")
    assert result.stderr.endswith("[rank 0] ValueError: boom\n") and "ValueError: boom" in text
    wait_until(lambda: log.read_text() == f"{text}from the server\n" and not jobs.processes(), 60)


def test_launch_in_a_notebook_does_not_wait_for_a_server(tmp_path):
    def train():
        print("hello")
        sys.stderr.write("careful\n")
        omnidist.fork(2, log_dir=tmp_path / "second")
        print("again", end="", flush=True)
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        servers = omnidist.launch(train, 2, log_dir=tmp_path / "first")
    for pid in servers:
        os.kill(pid, signal.SIGKILL)
    for rank in range(2):
        assert lines_of(rank, out.getvalue()) == ["hello", "again"]
        assert lines_of(rank, err.getvalue()) == ["careful"]
        first, second = (
            (tmp_path / f"{n}/rank{rank}.log").read_text() for n in ("first", "second")
        )
        assert (sorted(first.split()), second) == (["careful", "hello"], "again")


def test_a_rank_that_starts_its_own_log_gets_the_parents_report_last(tmp_path, capfd):
    def train():
        omnidist.fork(1, log_dir=tmp_path)
        os.write(1, b"a line\n" * 50_000 + b"last line")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(omnidist.LaunchError, match="killed by SIGKILL"):
        omnidist.launch(train, 1)
    assert capfd.readouterr().out.endswith("[rank 0] last line\n")
    *_, last, report = (tmp_path / "rank0.log").read_text().splitlines()
    assert last == "last line" and report.startswith("omnidist: rank 0 was killed by SIGKILL")


def test_a_second_host_numbers_its_logs_as_the_job_does(tmp_path, capfd):
    program = [sys.executable, "-S", "-c", "import os; print(os.environ['RANK'])"]
    run_job(Job(program, 2, node=Placement(rank=1, size=2), log_dir=tmp_path))
    assert sorted(capfd.readouterr().out.splitlines()) == ["[rank 2] 2", "[rank 3] 3"]
    logs = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert logs == {"rank2.log": "2\n", "rank3.log": "3\n"}


def test_the_tensorboard_recipe(jobs):
    (jobs.folder / "train.py").write_text(blocks("python")[0])
    result = jobs.start([sys.executable, "train.py"]).finish()
    result.succeeded()
    [folder] = (jobs.folder / "runs").iterdir()
    events, *logs = sorted(os.listdir(folder))
    assert events.startswith("events.out") and logs == ["rank0.log", "rank1.log"]
    scalars = EventAccumulator(str(folder)).Reload().Scalars("return")
    assert [(each.step, each.value) for each in scalars] == [(0, 0.5), (1, 1.5), (2, 2.5)]
    assert (folder / "rank1.log").read_text().splitlines() == lines_of(1, result.stdout)
    assert lines_of(1, result.stdout) == ["return 1", "return 2", "return 3"]


@pytest.mark.parametrize(
    ("arguments", "seeds"),
    [(["seed=1", "hydra.job.chdir=true"], {"": 1}), (["-m", "seed=1,2"], {"0": 1, "1": 2})],
    ids=["run", "multirun"],
)
def test_the_hydra_recipe(jobs, arguments, seeds):
    (jobs.folder / "train.py").write_text(blocks("python")[1])
    (jobs.folder / "config.yaml").write_text(blocks("yaml")[0])
    jobs.start([sys.executable, "train.py", *arguments]).finish().succeeded()
    assert [path.name for path in jobs.folder.iterdir() if path.is_dir()] == ["outputs"]
    [outputs] = (jobs.folder / "outputs").iterdir()
    for name, seed in seeds.items():
        folder = outputs / name
        assert (folder / "score.txt").read_text() == f"{2 * seed}\n"
        assert (folder / ".hydra/config.yaml").read_text() == f"seed: {seed}\n"
        for rank in range(2):
            log = (folder / f"rank{rank}.log").read_text()
            assert re.findall(r"^seed (\d)", log, re.MULTILINE) == [str(seed)]


def test_launch_from_a_process_that_logs_labels_and_logs_each_line_once(jobs):
    body = """
        fork(1, log_dir="logs")
        print("before")
        launch(lambda: print("from", get_rank()), 2, log_dir="logs")
    """
    result = jobs.run(body)
    assert sorted(result.stdout.splitlines()) == [
        "[rank 0] before",
        "[rank 0] from 0",
        "[rank 1] from 1",
    ]
    logs = [(jobs.folder / f"logs/rank{rank}.log").read_text() for rank in range(2)]
    assert logs == ["before\nfrom 0\n", "from 1\n"]
