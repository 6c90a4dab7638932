"""`launch`, from this process, from a script, and in a Jupyter kernel."""

import json
import os
import signal
import sys
import tempfile
import threading

import psutil
import pytest
import torch

import omnidist
from omnidist import LaunchError, launch


@pytest.fixture(autouse=True)
def leaves_no_trace(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def state():
        env = {name: text for name, text in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return env, handlers, omnidist.world_size(), torch.get_num_threads()

    before, children = state(), set(psutil.Process().children())
    yield
    assert state() == before
    assert set(psutil.Process().children()) <= children and not os.listdir(folder)


def test_a_closure_runs_at_several_sizes_and_results_come_by_rank(capsys):
    model, arguments = torch.nn.Linear(2, 1), list(sys.argv)

    def work(scale, *, shift):
        rank = omnidist.get_rank()
        print(f"rank {rank} says ±")
        assert sys.argv == arguments
        return rank, omnidist.dist_sum(model.weight * scale) + shift, lambda: rank

    for size in (3, 1):
        results = launch(work, size, args=(2,), kwargs={"shift": 1})
        assert [(rank, later()) for rank, _, later in results] == [(r, r) for r in range(size)]
        for _, total, _ in results:
            torch.testing.assert_close(total, model.weight.detach() * 2 * size + 1)
        lines = sorted(capsys.readouterr().out.splitlines())
        assert lines == [f"rank {rank} says ±" for rank in range(size)]


def test_the_first_failure_is_raised_with_its_traceback(capfd):
    class Diverged(Exception):
        pass

    def work():
        try:
            if omnidist.get_rank() == 1:
                raise Diverged("loss is nan", 17)
            omnidist.dist_sum(1)
        finally:
            omnidist.barrier()

    with pytest.raises(Diverged) as caught:
        launch(work, 2)
    assert caught.value.args == ("loss is nan", 17)
    assert str(caught.value.__cause__).startswith("on rank 1:")
    assert 'raise Diverged("loss is nan", 17)' in str(caught.value.__cause__)
    shown = capfd.readouterr().err
    assert shown.startswith("omnidist: the clean-up failed on rank 1:") and "Mismatch" in shown


def test_restarts_begin_afresh(capsys):
    def work():
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt == 0 and omnidist.get_rank() == 1:
            raise OSError("the simulator crashed")
        return attempt

    assert launch(work, 2, max_restarts=1) == [1, 1]
    assert capsys.readouterr().err.count("OSError: the simulator crashed") == 1


@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (lambda: threading.Lock(), TypeError, "result cannot be pickled"),
        (lambda: {}[("holds", threading.Lock())], LaunchError, "rank 0 failed with KeyError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), LaunchError, "rank 0 was killed by SIGKILL"),
        (lambda: sys.exit(0), LaunchError, "rank 0 exited without returning"),
    ],
    ids=["result", "error", "killed", "exit"],
)
def test_a_rank_that_cannot_return_a_result_is_an_error(work, kind, message):
    with pytest.raises(kind, match=message):
        launch(work, 1)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"fn": 3}, TypeError, "fn must be a function"),
        ({"fn": 2, "parallel": print}, TypeError, r"function first: write launch\(fn, 2\)"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be pickled"),
        ({"args": "ab"}, TypeError, "args must be a tuple"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"parallel": 0}, ValueError, "parallel must be"),
        ({"parallel": 1025}, ValueError, "parallel must be"),
        ({"max_restarts": -1}, ValueError, "max_restarts must be"),
        ({"device": "tpu"}, ValueError, "device must be"),
    ],
)
def test_bad_arguments_start_nothing(arguments, kind, message):
    with pytest.raises(kind, match=message):
        launch(**{"fn": print, "parallel": 2} | arguments)


def test_an_interrupt_ends_the_ranks_and_reaches_the_caller(jobs):
    job = jobs.start_script(
        """
        def work():
            report("running")
            barrier() if get_rank() else time.sleep(1000)
        try:
            launch(work, 2)
        except KeyboardInterrupt:
            import psutil
            report(len(psutil.Process().children(recursive=True)))
        """
    )
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGINT)
    assert job.finish().succeeded() == ["running", 0, "running"]


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(90)

    def run(self, cell, interrupt_at=None):
        """Return what the cell shows, and its error."""
        shown = []

        def show(message):
            if message["msg_type"] == "stream":
                shown.append(message["content"]["text"])
                if interrupt_at and interrupt_at in shown[-1]:
                    self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(cell, timeout=120, output_hook=show)["content"]
        return "".join(shown), reply.get("ename") and f"{reply['ename']}: {reply['evalue']}"


@pytest.fixture
def notebook(jobs):
    jupyter = pytest.importorskip("jupyter_client")
    specs = jobs.folder / "kernels"
    (specs / "here").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (specs / "here/kernel.json").write_text(json.dumps({"argv": argv, "display_name": "here"}))
    manager = jupyter.KernelManager(
        kernel_name="here",
        kernel_spec_manager=jupyter.kernelspec.KernelSpecManager(kernel_dirs=[str(specs)]),
        connection_file=str(jobs.folder / "connection.json"),
    )
    # ipykernel captures less when it sees that pytest runs it.
    env = {name: text for name, text in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    env |= {"IPYTHONDIR": str(jobs.folder), "TMPDIR": str(jobs.temporary)}
    manager.start_kernel(cwd=jobs.folder, env=env | {"TEST_JOB": str(jobs.folder)})
    try:
        notebook = Notebook(manager)
        yield notebook
        notebook.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def test_in_a_jupyter_kernel(notebook):
    _, error = notebook.run("import sys, time\nfrom omnidist import *\nfork(2)")
    assert error.startswith("LaunchError") and "notebook" in error and "launch(" in error

    cell = "launch(lambda: (print('training'), time.sleep(1000)), 1)"
    assert notebook.run(cell, interrupt_at="training") == ("training\n", "KeyboardInterrupt: ")

    cell = """
        offset = 10
        def work():
            print("rank", get_rank(), file=sys.stderr if get_rank() else sys.stdout)
            return dist_sum(get_rank() + offset).item()
        print(launch(work, 2))
    """
    shown, error = notebook.run(cell)
    assert (sorted(shown.splitlines()), error) == (["[21, 21]", "rank 0", "rank 1"], None)

    cell = """
        import gymnasium as gym
        from omnidist.vector import ParallelVectorEnv
        class Bonus(gym.RewardWrapper):
            def reward(self, reward):
                return reward + offset
        envs = ParallelVectorEnv([lambda: Bonus(gym.make("CartPole-v1"))] * 2, workers=1)
        envs.reset()
        print(envs.step([0, 1])[1])
        envs.close()
    """
    assert notebook.run(cell) == ("[11. 11.]\n", None)
