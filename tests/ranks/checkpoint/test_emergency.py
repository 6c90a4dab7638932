"""`save_checkpoint` after an interrupt or in a signal handler, wherever the other ranks are."""

import itertools
import os
import signal
import sys
import time

import pytest
import torch

import omnidist
from omnidist.arrays import transfers
from omnidist.arrays.plan import BUCKET_BYTES
from omnidist.checkpoint import emergency
from omnidist.runtime.group import current_communicator
from omnidist.runtime.process import process
from omnidist.transport.collective.gloo import GlooTransport

# These tests use an alarm in place of the real signal, so that each rank gets it at a chosen point.


def record_signal(number):
    process.signals.record(number)


def after(seconds, handler):
    def on_alarm(number, frame):
        record_signal(signal.SIGINT if handler is signal.default_int_handler else signal.SIGTERM)
        handler(number, frame)

    omnidist.barrier()  # The ranks do not start a task at the same time.
    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def assert_loads(pool, path):
    assert pool.run(omnidist.load_checkpoint, path) == [("whole", r) for r in range(pool.size)]


@pytest.mark.parametrize("where", ["except", "after it"])
def test_a_save_after_ctrl_c_has_caught_one_rank_inside_a_collective(several, tmp_path, where):
    def train():
        save = lambda: omnidist.save_checkpoint(tmp_path / "c.pt", "whole", rank)  # noqa: E731
        rank = omnidist.get_rank()
        after(0.3 if rank else 0.1, signal.default_int_handler)
        try:
            omnidist.dist_sum(1) if rank == 0 else time.sleep(50)
        except KeyboardInterrupt:
            if where == "except":
                return save()
        save()

    several.run(train)
    assert_loads(several, tmp_path / "c.pt")


def test_peers_that_wait_elsewhere_are_interrupted_and_reach_the_save(trio, tmp_path):
    def train(peers_call):
        try:
            if omnidist.get_rank() == 1:
                raise KeyboardInterrupt
            peers_call()
        except (KeyboardInterrupt, omnidist.PeerLostError) as error:
            omnidist.save_checkpoint(tmp_path / "c.pt", "whole", omnidist.get_rank())
            assert omnidist.get_rank() == 1 or "contextlib" not in str(error)
            return type(error)

    assert trio.run(train, omnidist.barrier) == [KeyboardInterrupt] * 3
    assert_loads(trio, tmp_path / "c.pt")
    (tmp_path / "c.pt").unlink()
    trio.run(train, lambda: omnidist.save_checkpoint(tmp_path / "every-epoch.pt", "early"))
    assert_loads(trio, tmp_path / "c.pt")
    assert os.listdir(tmp_path) == ["c.pt"]


def test_a_save_in_a_handler_while_rank_0_is_inside_a_collective(pair, tmp_path):
    def train():
        def save(*_):
            omnidist.save_checkpoint(tmp_path / "c.pt", "whole", omnidist.get_rank())
            sys.exit()

        after(0.3 if omnidist.get_rank() else 0.1, save)
        with pytest.raises(SystemExit):
            omnidist.dist_sum(1) if omnidist.is_master() else time.sleep(50)

    pair.run(train)
    assert_loads(pair, tmp_path / "c.pt")


@pytest.mark.parametrize(("number", "emergency_groups"), [(signal.SIGTERM, 2), (signal.SIGUSR2, 0)])
def test_a_save_after_a_signal_leaves_a_working_group_usable(
    pair, tmp_path, number, emergency_groups
):
    def train():
        record_signal(number)
        before = emergency._groups_created.get(current_communicator(), 0)
        for _ in range(2):
            try:
                raise StopIteration
            except StopIteration:
                omnidist.save_checkpoint(tmp_path / "c.pt", "whole", omnidist.get_rank())
            time.sleep(0.3 * omnidist.get_rank())
        after = emergency._groups_created.get(current_communicator(), 0)
        return omnidist.dist_sum(1).item(), after - before

    assert pair.run(train) == [(2, emergency_groups)] * 2
    assert_loads(pair, tmp_path / "c.pt")


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_between_two_buckets_makes_the_peer_raise(pair, kind):
    def average():
        # A transposed gradient is staged, so that the buckets go one by one.
        weight = torch.zeros(BUCKET_BYTES // 4, 2).T.requires_grad_()
        weight.grad = torch.ones_like(weight)
        staged, buckets = transfers._exchange_staged, []

        def interrupted(*arguments):
            buckets.append(1)
            if len(buckets) == 2 and omnidist.get_rank() == 1:
                raise kind
            return staged(*arguments)

        transfers._exchange_staged = interrupted
        try:
            with pytest.raises(kind if omnidist.get_rank() else omnidist.PeerLostError):
                omnidist.avg_grads([weight])
        finally:
            transfers._exchange_staged = staged
        with pytest.raises(omnidist.OmnidistError, match=f"interrupted by {kind.__name__}"):
            omnidist.avg_grads([weight])

    pair.run(average)


def interrupt_at(point, function):
    """Raise KeyboardInterrupt at the signal check numbered `point` within `function`.

    Python checks for signals as a function starts, and as a C function returns.
    """
    points = itertools.count()

    def hook(frame, event, argument):
        callers = frame.f_code, frame.f_back and frame.f_back.f_code
        if event in ("call", "c_return") and function.__code__ in callers and next(points) == point:
            raise KeyboardInterrupt  # This also removes the hook.

    sys.setprofile(hook)


@pytest.mark.slow
def test_a_save_works_wherever_ctrl_c_has_come_while_gloo_starts_its_work(pools, tmp_path):
    @pools(2, "gloo").run
    def _():
        for point in itertools.count():
            with omnidist.split(0) as group:
                try:
                    if group.rank == 0:
                        interrupt_at(point, GlooTransport._all_to_all)
                        omnidist.barrier()
                    raise KeyboardInterrupt
                except KeyboardInterrupt:
                    is_past_the_last = sys.getprofile() is not None
                    sys.setprofile(None)
                    omnidist.save_checkpoint(tmp_path / "c.pt", point)
            group.close()
            assert omnidist.load_checkpoint(tmp_path / "c.pt")[0] == point
            if omnidist.dist_any(is_past_the_last):
                break
