"""A vector's workers resemble their caller, share out its cores, and never outlive it."""

import contextlib
import gc
import os
import random
import signal
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest

import omnidist
from omnidist.system import cpus
from omnidist.vector import ParallelVectorEnv
from omnidist.vector.cores import CoreShare
from support.envs import Counter, calls_of, counters
from support.jobs import TESTS, importing_from, wait_until
from support.ranks import linux

closing = contextlib.closing
HELPERS = importing_from(TESTS)
IMPORTS = """
import gymnasium as gym, numpy as np
from omnidist.vector import ParallelVectorEnv
from support.envs import Counter, counters, plan_fault
"""


def start(jobs, script, *arguments, **options):
    return jobs.start_script(IMPORTS + textwrap.dedent(script), *arguments, env=HELPERS, **options)


def test_a_script_needs_no_guard_and_its_classes_and_ids_work(jobs):
    (jobs.folder / "elsewhere").mkdir()
    (jobs.folder / "elsewhere" / "simulator.py").write_text(
        "import gymnasium as gym\n"
        "from support.envs import Counter\n"
        "gym.register('Packaged-v0', 'simulator:Counter', max_episode_steps=50)\n"
    )
    script = """
        import dataclasses, threading, warnings
        print("the script runs")
        sys.path.append(os.path.abspath("elsewhere"))
        os.chdir("elsewhere")
        os.environ["SETTING"] = "é $HOME"
        warnings.filterwarnings("ignore", "unwanted")
        import simulator
        gym.spec("Packaged-v0").max_episode_steps = 2
        LEVEL = 1

        @dataclasses.dataclass
        class Event:
            step: int
            def level(self):
                return LEVEL

        class Crash(Exception):
            pass

        class Own(Counter):
            def step(self, action):
                warnings.warn("unwanted")
                return *super().step(action)[:4], {"event": Event(3)}
            def look(self):
                folder, heavy = os.path.basename(os.getcwd()), "torch._C" in sys.modules
                return [folder, os.environ["SETTING"], sys.argv[1:], heavy]
            def crash(self):
                raise Crash("its text")

        gym.register("Own-v0", f"{__name__}:Own")
        gym.register("Locked-v0", Own, kwargs={"folder": threading.Lock()})
        make = lambda name: lambda: gym.make(name, disable_env_checker=True)
        envs = ParallelVectorEnv([make("Own-v0"), *[make("Packaged-v0")] * 2], workers=1)
        envs.reset()
        envs.step([0] * 3)
        *_, truncated, info = envs.step([0] * 3)
        LEVEL = 2
        report([truncated.tolist(), type(info["event"][0]) is Event, Event(0).level()])
        envs = ParallelVectorEnv([Own], workers=1)
        report(envs.call("look")[0])
        try:
            envs.call("crash")
        except Crash as error:
            report(str(error))
        try:
            ParallelVectorEnv([make("Locked-v0")], workers=1)
        except TypeError as error:
            report(str(error))
    """
    result = start(jobs, script, "--flag").finish()
    stepped, seen, crash, locked = result.succeeded()
    assert result.stdout.count("the script runs") == 1
    assert stepped == [[False, True, True], True, 2]
    assert seen == ["elsewhere", "é $HOME", ["--flag"], False]
    assert crash == "its text" and "the registration of Locked-v0 cannot be pickled" in locked


def test_a_worker_has_one_set_of_the_scripts_globals_and_keeps_it(jobs):
    script = """
        GRAVITY = 9.8
        class Planet(Counter):
            made = 0
            def __init__(self):
                super().__init__()
                Planet.made += 1
            def look(self, *_):
                return GRAVITY, Planet.made
        gym.register("Planet-v0", Planet)
        def make():
            global GRAVITY
            GRAVITY = 1.6
            return gym.make("Planet-v0")
        envs = ParallelVectorEnv([make] * 2, workers=1)
        report([envs.call("look")[0], envs.call("look", Planet)[0]])
    """
    assert start(jobs, script).finish().succeeded() == [[[1.6, 2], [1.6, 2]]]


def test_a_module_that_makes_a_vector_as_it_is_imported_is_refused(jobs):
    module = "def make():\n    return Counter()\nenvs = ParallelVectorEnv([make], workers=1)\n"
    (jobs.folder / "experiment.py").write_text(IMPORTS + module)
    result = start(jobs, "import experiment").finish()
    assert result.status == 1 and "while it is being imported" in result.stderr.splitlines()[-1]


def test_each_factory_is_called_once_and_in_a_worker(tmp_path):
    with closing(ParallelVectorEnv(counters(tmp_path, 7), workers=2)) as envs:
        first, second = envs.worker_pids
        expected = [(first if index < 4 else second, index) for index in range(7)]
        assert sorted(calls_of(tmp_path, "build"), key=lambda call: call[1]) == expected
    assert sorted(calls_of(tmp_path, "close")) == sorted(expected) and envs.worker_pids == []


def test_global_streams_differ_and_follow_the_seed():
    class Noisy(Counter):
        def draw(self):
            return random.random(), np.random.rand()

    before = np.random.get_state()[1:3]
    with closing(ParallelVectorEnv([Noisy] * 2, workers=2)) as envs:
        draws = [envs.call("draw")]
        for seed in 1, 2, 1:
            envs.reset(seed=seed)
            draws.append(envs.call("draw"))
    assert draws[1] == draws[3] and len(set(np.ravel(draws[:3]))) == 12
    ParallelVectorEnv([Noisy], workers=0).reset(seed=1)
    assert all(map(np.array_equal, np.random.get_state()[1:3], before))


@linux
def test_the_workers_outlive_their_thread_sleep_and_end_with_the_last_reference(tmp_path):
    made = []
    thread = threading.Thread(
        target=lambda: made.append(ParallelVectorEnv(counters(tmp_path, 1), workers=1))
    )
    thread.start()
    thread.join()
    made[0].reset()
    worker = psutil.Process(*made[0].worker_pids)
    before = sum(worker.cpu_times()[:2])
    time.sleep(1)
    assert sum(worker.cpu_times()[:2]) - before < 0.1
    assert made[0].step([0])[1] == [1]
    gc.disable()
    try:
        made.clear()
    finally:
        gc.enable()
    assert not worker.is_running() and calls_of(tmp_path, "close") == [(worker.pid, 0)]


def test_an_environments_own_processes_can_be_terminated(jobs):
    script = """
        import multiprocessing, subprocess
        class Server(Counter):
            def stop_children(self):
                forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])
                forked.start()
                forked.terminate()
                forked.join()
                statuses = [forked.exitcode]
                for number in signal.SIGTERM, signal.SIGINT:
                    (child := subprocess.Popen(["sleep", "99"])).send_signal(number)
                    statuses.append(child.wait())
                return statuses
        envs = ParallelVectorEnv([Server], workers=1)
        if not os.fork():
            try:
                envs.reset()
            except OmnidistError:
                envs.close()  # Neither this nor the child's exit may end the workers.
                sys.exit()
            sys.exit("a forked child has used the vector")
        os.wait()
        report(envs.call("stop_children")[0])
    """
    assert start(jobs, script).finish().succeeded() == [[-15, -15, -2]]


HANGING = """
import subprocess
def make(index):
    subprocess.Popen(["sleep", "999"], start_new_session=index == 0)
    return Counter(".", index)
envs = ParallelVectorEnv([lambda i=i: make(i) for i in range(3)], workers=3)
envs.reset()
plan_fault(".", 0, "step", "hang in C")
plan_fault(".", 1, "step", "hang in Python")
report("ready")
"""


@pytest.mark.parametrize("ending", ["SIGKILL", "Ctrl-C", "an exception"])
def test_nothing_outlives_the_caller_and_what_can_be_closed_is(jobs, ending):
    last = (
        "envs.step_async([0] * 3); input(); 1 / 0"
        if ending == "an exception"
        else "envs.step([0] * 3)"
    )
    job = start(jobs, HANGING + last, stdin=-1, start_new_session=True)
    job.wait_for_reports(1)
    wait_until(lambda: len(calls_of(jobs.folder, "step")) == 3, 30)
    time.sleep(0.2)
    if ending == "an exception":
        job.process.stdin.write(b"\n")
    else:
        os.killpg(job.process.pid, signal.SIGKILL if ending == "SIGKILL" else signal.SIGINT)
    job.process.stdin.close()
    result = job.finish(10)
    wait_until(lambda: not jobs.processes(), 3)
    assert result.stderr.count("Traceback") == (ending != "SIGKILL"), result.stderr
    assert sorted(index for _, index in calls_of(jobs.folder, "close")) == [1, 2]


def test_environments_are_closed_if_the_caller_is_slow_to_die(jobs):
    # Linux closes a dying process's files some time before it makes orphans of its children.
    last = """
        import os, time
        from pathlib import Path
        from support.envs import calls_of
        envs.step_async([0] * 3)
        while len(calls_of(Path(), "step")) < 3:
            time.sleep(0.01)
        envs._engine._workers._reaper._process.stdin.close()
        time.sleep(0.2)
        os._exit(0)
    """
    start(jobs, HANGING + textwrap.dedent(last)).finish(30)
    wait_until(lambda: not jobs.processes(), 3)
    assert sorted(index for _, index in calls_of(jobs.folder, "close")) == [1, 2]


def test_after_ctrl_c_in_a_step_the_vector_goes_on():
    class Interrupting(Counter):
        def step(self, action):
            if action:
                os.kill(os.getppid(), signal.SIGINT)
                time.sleep(0.5)
            return super().step(action)

    with closing(ParallelVectorEnv([Interrupting] * 2, workers=2)) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step(np.array([0, 1]))
        observations, *_, info = envs.step(np.array([0, 0]))
        assert observations[:, 2].tolist() == info["step"].tolist() == [2, 2]


def test_ctrl_c_at_any_line_leaves_the_vector_usable(jobs):
    """Interrupts a step, with and without a restart in it, and a reset, at each line in turn."""
    script = """
        import itertools, logging, psutil
        logging.disable()
        envs = ParallelVectorEnv(counters(".", 2, 10**9), workers=2, max_restarts=10**6)
        envs.reset()

        def interrupt_at(count, call):
            lines = itertools.count()
            def trace(frame, event, _):
                if "/omnidist/vector/" not in frame.f_code.co_filename:
                    return None
                if event == "line" and next(lines) == count:
                    signal.raise_signal(signal.SIGINT)
                return trace
            sys.settrace(trace)
            try:
                call()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            return next(lines) > count

        def step_that_raises():
            plan_fault(".", 1, "step", "raise")
            envs.step(np.zeros(2, int))

        tried = 0
        for call in lambda: envs.step([0, 0]), step_that_raises, envs.reset:
            for count in itertools.count():
                if not interrupt_at(count, call):
                    break
                tried += 1
                assert envs.call("poke") == (0, 1)
                if os.path.exists("1-step"):
                    os.remove("1-step")
                envs.reset()
                observations, *_, info = envs.step(np.zeros(2, int))
                assert observations[:, 2].tolist() == info["step"].tolist() == [1, 1], count

        start = subprocess.Popen.__init__
        def start_and_interrupt(*args, **kwargs):
            start(*args, **kwargs)
            signal.raise_signal(signal.SIGINT)
        subprocess.Popen.__init__ = start_and_interrupt
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        restarts = envs.restarts
        interrupt_at(-1, envs.reset)
        envs.reset()
        report([tried > 300, envs.restarts - restarts, len(psutil.Process().children())])
    """
    assert start(jobs, "import subprocess" + textwrap.dedent(script)).finish().succeeded() == [
        [True, 1, 3]
    ]


def test_ctrl_c_in_close_leaves_no_hung_worker(jobs):
    script = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        envs.step_async([0] * 3)
        signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
        envs.close()
    """
    assert "KeyboardInterrupt" in start(jobs, HANGING + textwrap.dedent(script)).finish().stderr


def test_close_lets_a_step_finish_and_then_waits_for_a_slow_close(tmp_path):
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.05)
            return super().step(action)

        def close(self):
            time.sleep(1.5)
            (tmp_path / "closed").touch()

    (envs := ParallelVectorEnv([Slow], workers=1)).reset()
    envs.step_async([0])
    envs.close()
    assert (tmp_path / "closed").exists()
    with pytest.raises(omnidist.OmnidistError, match="has been closed"):
        envs.step_wait()


def test_a_schedulers_signals_to_all_processes_spare_the_workers(jobs):
    script = """
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
            signal.signal(number, lambda *_: None)
        report("ready")
        envs = ParallelVectorEnv(counters(None, 2), workers=2)
        envs.reset()
        for _ in range(100):
            envs.step([0, 0])
            time.sleep(0.003)
    """
    job = start(jobs, script)
    job.wait_for_reports(1)
    while job.process.poll() is None:  # This covers the workers' start too.
        for each in jobs.processes():
            with contextlib.suppress(psutil.Error):
                if "reaper" not in " ".join(each.cmdline()) and each.pid != job.process.pid:
                    each.send_signal(random.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]))
        time.sleep(0.02)
    job.finish().succeeded()


@linux
def test_ranks_divide_the_cores_and_one_ranks_restart_disturbs_no_other(jobs):
    script = """
        if fork(2):
            sys.exit()
        class Ranked(Counter):
            def where(self):
                return [get_rank(), is_master(), sorted(os.sched_getaffinity(0))]
        plain = ParallelVectorEnv([Ranked] * 64)
        envs = ParallelVectorEnv([Ranked] * 64, max_restarts=1)
        envs.reset()
        with profile() as timings:
            for step in range(4):
                if step == 2 and get_rank() == 1:
                    os.kill(envs.worker_pids[0], signal.SIGKILL)
                lost = dist_sum(int(envs.step([0] * 64)[3].any()))
                assert lost == (step == 2)
        calls = [row.calls for row in timings.rows if row.name == "vector step"]
        assert "waited for its vector environments" in str(timings)
        counts = len(plain.worker_pids), len(envs.worker_pids), envs.restarts
        report([*counts, calls, envs.call("where")])
    """
    result = start(jobs, script).finish()
    assert result.status == 0 and result.stderr.count("omnidist: restart 1 of") == 1, result
    share, used = min(max(1, cpus.count_usable() // 2), 64), []
    for rank, (plain, workers, restarts, calls, places) in enumerate(result.reports):
        assert (plain, workers, restarts, calls) == (share * (share > 1), share, rank, [4, 4])
        assert {(each[0], each[1]) for each in places} == {(rank, False)}
        used.append({cpu for each in places for cpu in each[2]})
    assert used[0].isdisjoint(used[1]) or cpus.count_usable() < 2


def test_workers_divide_all_the_cores_so_that_jobs_need_not_share_any(monkeypatch):
    monkeypatch.setattr(cpus, "allowed", lambda: list(range(16)))
    monkeypatch.setattr(cpus, "quota", lambda: float("inf"))
    monkeypatch.setattr(cpus, "group_by_core", lambda found: [[n, n + 8] for n in found if n < 8])
    share = CoreShare()
    assert share.count == 8
    for workers, fewest in (2, 8), (5, 2), (8, 2), (16, 1):
        parts = [share.cpus_of(worker, workers) for worker in range(workers)]
        assert sorted(cpu for part in parts for cpu in part) == list(range(16))
        assert min(map(len, parts)) == fewest and share.allows_yielding(workers)
    assert len(share.cpus_of(3, 17)) == 16 and not share.allows_yielding(17)
    monkeypatch.setattr(cpus, "quota", lambda: 2.0)  # Yielding would use up the quota.
    assert CoreShare().count == 2 and not CoreShare().allows_yielding(2)


@linux
@pytest.mark.parametrize(("threads", "slow_steps"), [(3, 0), (40, 1)])
def test_torchs_idle_threads_are_paused_for_a_step_and_their_count_stays(jobs, threads, slow_steps):
    """A few threads are paused even for a step that is expected to take no time."""
    script = f"""
        import ctypes, psutil, torch
        from support.envs import SlowCounter
        torch.set_num_threads({threads})
        envs = ParallelVectorEnv([SlowCounter], workers=1)
        envs.reset()
        count = psutil.Process().num_threads
        for _ in range({slow_steps}):
            envs.step([0])
        torch.ones(10**7).sum()
        before = count()
        envs.step([0])
        can_pause = hasattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all")
        while can_pause and count() != before - {threads - 1}:
            time.sleep(0.01)  # The system takes a moment to remove them.
        torch.ones(10**7).sum()
        report([can_pause, count() - before, torch.get_num_threads()])
    """
    env = HELPERS | {"OMP_WAIT_POLICY": ""}
    result = jobs.start_script(IMPORTS + textwrap.dedent(script), env=env).finish(60)
    [[can_pause, *counts]] = result.reports
    assert counts == [0, threads]
    assert ("Set OMP_WAIT_POLICY=passive" in result.stderr) != can_pause


@linux
def test_a_vector_works_in_a_forked_child_that_lacks_its_parents_torch_threads(jobs):
    script = """
        import multiprocessing, sys, torch
        def evaluate():
            from omnidist.vector import ParallelVectorEnv
            from support.envs import SlowCounter
            envs = ParallelVectorEnv([SlowCounter], workers=1)
            envs.reset()
            print([int(envs.step([0])[0][0, 2]) for _ in range(3)], flush=True)
            envs.close()
        def evaluate_in_child():
            torch.ones(10**6).sum()
            (child := multiprocessing.get_context("fork").Process(target=evaluate)).start()
            child.join(30)
            child.kill()
        torch.set_num_threads(3)
        assert "omnidist" not in sys.modules
        evaluate_in_child()
        evaluate()
        evaluate_in_child()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = jobs.start(command, HELPERS | {"OMP_WAIT_POLICY": ""}).finish()
    assert result.stdout.splitlines() == ["[1, 2, 3]"] * 3, result.stderr


def test_an_old_gymnasium_is_refused(jobs):
    script = "import gymnasium; del gymnasium.vector.AutoresetMode; import omnidist.vector"
    result = jobs.start([sys.executable, "-c", script]).finish()
    assert "need Gymnasium 1.1 or later" in result.stderr.splitlines()[-1]


@linux
def test_a_lack_of_descriptors_is_named(jobs):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
        ParallelVectorEnv([Counter] * 32, workers=32)
    """
    assert "raise `ulimit -n`" in start(jobs, script).finish().stderr.splitlines()[-1]
