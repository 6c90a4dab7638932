"""A subprocess of a rank is not a rank."""

import gc
import os
import signal
import time

import torch.distributed as dist

import omnidist
from omnidist.transport.collective.gloo import connect_gloo


def test_environment_workers_by_every_start_method(jobs):
    reports = jobs.run(
        """
        import gymnasium as gym

        class Probe(gym.Wrapper):
            def probe(self):
                try:
                    dist_sum(1)
                except OmnidistError as error:
                    return [get_rank(), is_master(), fork(2), "not a rank" in str(error)]

        def make():
            return Probe(gym.make("CartPole-v1"))

        if fork(2):  # Spawned workers run this line too.
            sys.exit()
        if __name__ == "__main__":
            seen = []
            for method in [["fork", "spawn"], ["forkserver"]][get_rank()]:
                envs = gym.vector.AsyncVectorEnv([make], context=method)
                envs.reset(seed=0)
                envs.step(envs.action_space.sample())
                seen += envs.call("probe")
                envs.close()
            report([seen, dist_sum(1).item()])
        """,
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},  # of forking beside gloo's threads
    ).succeeded()
    assert reports == [[[[0, False, False, True]] * 2, 2], [[[1, False, False, True]], 2]]


def test_other_descendants_are_lone_and_may_fork_but_not_the_same_command(jobs):
    jobs.write(
        """
        before = [get_rank(), world_size(), is_master(), dist_sum(1).item()]
        if fork(2):
            print(before)
            sys.exit()
        report(dist_sum(get_rank() + 1).item())
        """,
        "inner.py",
    )
    result = jobs.run(
        """
        import subprocess
        if fork(2):
            sys.exit()
        script = "inner.py" if get_rank() else "train.py"
        done = subprocess.run([sys.executable, script], capture_output=not get_rank(), text=True)
        if is_master():
            print("refused", done.returncode, "LaunchError: A subprocess of a rank" in done.stderr)
        barrier()
        """
    )
    assert result.succeeded() == [3, 3]
    assert "[0, 1, True, 1]" in result.stdout and "refused 1 True" in result.stdout


def test_a_forked_child_is_lone_and_exits_normally(jobs):
    """The child would hang if it finalised the gloo group that it has inherited."""
    reports = jobs.run(
        """
        os.environ["OMNIDIST_TRANSPORT"] = "gloo"
        if fork(2):
            sys.exit()
        barrier()
        if not (child := os.fork()):
            shutdown()
            sys.exit(40 + int(dist_sum(1)) + world_size())
        report([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), dist_sum(1).item()])
        """,
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    ).succeeded()
    assert reports == [[42, 2]] * 2


def test_a_forked_child_leaves_the_ranks_group_alone(pair):
    def fork_and_go_on():
        garbage = [connect_gloo(dist.HashStore(), 0, 1, "lo")]
        garbage.append(garbage)  # as a traceback or a model may hold a group that is done with
        del garbage
        if not (child := os.fork()):
            signal.alarm(30)
            omnidist.shutdown()
            gc.collect()
            os._exit(omnidist.world_size())
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        # Rank 0 waits long enough to check for ranks that have left.
        time.sleep(0.3 * omnidist.get_rank())
        return status, omnidist.dist_sum(1).item(), dist.is_initialized()

    assert pair.run(fork_and_go_on) == [(1, 2, True)] * 2


def test_a_child_can_be_terminated_the_moment_it_is_forked(jobs):
    reports = jobs.run(
        """
        import multiprocessing
        should_stop()
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3,))
            child.start()
            child.terminate()
            child.join()
            report(child.exitcode)
        """
    ).succeeded()
    assert reports == [-signal.SIGTERM] * 20
