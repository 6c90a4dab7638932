"""Jobs that use `resumable` get past kills, repeating crashes and requests to stop."""

import os
import signal

import pytest

import omnidist
from support.jobs import TESTS, importing_from
from support.resuming import rounds_in

ENV = importing_from(TESTS)
NEW_STREAMS = "draws new random streams"

TRAINING = """
    if fork({fork}):
        sys.exit()
    from support.resuming import Training, undisturbed
    training = Training()
    state = training.shared, training.local
    for number in omnidist.resumable("c.pt", range(30), *state, every={every}):
        training.train_one_round()
        {fault}
    report([training.digest() == undisturbed(30), restart_count()])
"""


@pytest.mark.parametrize(("size", "every"), [(1, 1e-6), (2, 0)])
def test_each_kill_after_a_save_is_resumed_exactly(jobs, size, every):
    fault = "if (restart_count(), number, get_rank()) in [(0, 7, 0), (1, 8, world_size() - 1)]:"
    fault += " os.kill(os.getpid(), 9)"
    script = TRAINING.format(fork=f"{size}, max_restarts=2", every=every, fault=fault)
    result = jobs.run(script, env=ENV)
    assert result.status == 0 and result.reports == [[True, 2]] * size, result
    assert "at round 7," in result.stderr and "at round 8," in result.stderr
    assert NEW_STREAMS not in result.stderr


@pytest.mark.parametrize(
    ("every", "launcher", "stream"),
    [
        (1000, "", "training.env.np_random.bit_generator.state"),
        (
            0,
            ", torchrun=True",
            "omnidist.broadcast_object(bytes(sys.modules['torch'].get_rng_state()))",
        ),
    ],
    ids=["rare saves", "torchrun"],
)
def test_a_crash_that_depends_on_the_state_is_passed_at_the_second_restart(
    jobs, every, launcher, stream
):
    # The first attempt records the state in which it crashes, and so does any that gets there.
    fault = f"""
        if number == 23:
            state, record = repr({stream}), open(f"doomed-{{get_rank()}}", "a+")
            record.seek(0)
            if record.read() in ("", state):
                record.truncate(0), record.write(state), record.close()
                omnidist.barrier()
                raise RuntimeError("doomed")
    """
    script = TRAINING.format(fork=f"2, max_restarts=2{launcher}", every=every, fault=fault)
    result = jobs.run(script, env=ENV)
    assert result.status == 0 and result.reports == [[False, 2]] * 2, result
    assert result.stderr.count(NEW_STREAMS) == 1


def test_new_streams_differ_each_time_and_only_where_the_old_ones_did(jobs):
    script = """
        if fork(2, max_restarts=3):
            sys.exit()
        import random, numpy as np
        for _ in resumable("earlier.pt", range(2), {}):
            pass
        seed_all(0)
        common, own = np.random.default_rng(0), np.random.default_rng(get_rank())
        for _ in resumable("c.pt", range(1), {"common": common}, {"own": [own]}):
            streams = common, own, random, np.random
            report([*(each.random() for each in streams), torch.rand(()).item()])
            barrier()
            assert restart_count() == 3
    """
    result = jobs.run(script)
    assert result.status == 0 and result.stderr.count(NEW_STREAMS) == 2, result
    first, second = result.reports[:4], result.reports[4:]
    assert first[0] == first[1] and second[0] == second[1]
    common, *others = zip(*first[1:], *second[1:], strict=True)
    assert common[:3] == common[3:] and len(set(common)) == 3
    assert [len(set(draws)) for draws in others] == [6] * 4


STOPPING = """
    if fork({size}, max_restarts={restarts}):
        sys.exit()
    seen = []
    try:
        for number in resumable("c.pt", range(6), {{"seen": seen}}, every=1000):
            seen.append(number)
            if number == 2:
                report(os.getpid())
                while not should_stop():
                    time.sleep(0.01)
        report(seen)
    finally:
        if is_master() and len(seen) == 3 and world_size() > 1:
            time.sleep(2.5)  # longer than a rank has after another one has failed
            print("cleaned up")
"""


@pytest.mark.parametrize(
    ("size", "number", "target"),
    [(2, signal.SIGTERM, "parent"), (2, signal.SIGUSR1, "rank"), (1, signal.SIGTERM, "parent")],
)
def test_a_request_to_stop_saves_and_exits_and_the_same_command_goes_on(jobs, size, number, target):
    script = STOPPING.format(size=size, restarts=size - 1)
    job = jobs.start_script(script)
    pids = job.wait_for_reports(size)
    os.kill(job.process.pid if target == "parent" else pids[-1], number)
    result = job.finish()
    assert (result.status, result.reports) == (128 + number, pids), result
    assert result.stderr.splitlines() == [
        f"omnidist: stopping on {number.name}, with 3 rounds saved in c.pt.",
        *[f"omnidist: got {number.name}; all ranks have been stopped."] * (size > 1),
    ]
    assert ("cleaned up" in result.stdout) == (size > 1) and rounds_in(jobs.folder / "c.pt") == 3
    again = jobs.run(script)
    assert again.status == 0 and again.reports == [[0, 1, 2, 3, 4, 5]] * size, again


def test_a_learner_stops_under_alone_and_its_waiting_actor_is_no_failure(jobs):
    script = """
        if fork(2, max_restarts=1):
            sys.exit()
        if is_master():
            with alone():
                for number in resumable("c.pt", range(10**9), {}):
                    if number == 0:
                        report("training")
        else:
            recv(0)
    """
    job = jobs.start_script(script)
    job.wait_for_reports(1)
    job.process.send_signal(signal.SIGTERM)
    result = job.finish()
    assert result.status == 143 and "PeerLostError" not in result.stderr, result
    assert f"with {rounds_in(jobs.folder / 'c.pt')} rounds saved" in result.stderr


def test_a_slow_team_reaches_its_save_although_a_waiting_rank_fails(jobs):
    script = """
        if fork(3):
            sys.exit()
        rank = get_rank()
        should_stop()
        with alone():
            for number in resumable(f"{rank}.pt", range(5 * rank), {}, every=1000):
                if number == 2:
                    report("training")
                    while not should_stop():
                        time.sleep(0.01)
                    time.sleep(3 * (rank == 2))
        barrier()
    """
    job = jobs.start_script(script)
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGTERM)
    result = job.finish()
    assert result.status == 143, result
    assert [rounds_in(jobs.folder / f"{rank}.pt") for rank in (1, 2)] == [3, 3]


def test_a_signal_that_reached_only_a_rank_of_launch_is_not_raised_in_the_caller(tmp_path):
    def train():
        for _ in omnidist.resumable(path, range(5), {}):
            os.kill(os.getpid(), signal.SIGUSR1)

    received, path = [], tmp_path / "c.pt"
    previous = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    try:
        with pytest.raises(omnidist.LaunchError, match="stopped by SIGUSR1"):
            omnidist.launch(train, 1, max_restarts=1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert received == [] and rounds_in(path) == 1
