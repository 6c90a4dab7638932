"""When the ranks' calls differ, all get a `MismatchError`, lose no data and can continue."""

import re
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch
from torch import nn, ones, zeros

import omnidist as od
from omnidist import MismatchError, get_rank
from omnidist.runtime.group import current_communicator
from support.ranks import agreed, assert_same, grads, mlp, noise, own


def mismatch(*calls):
    """Make this rank's call of `calls`, and return the rows of the error without their padding."""
    with pytest.raises(MismatchError) as caught:
        own(*calls)()
    assert od.dist_sum(1).item() == od.world_size()
    return [re.sub(" +", " ", row.strip()) for row in str(caught.value).splitlines()[1:-2]]


def test_the_message_groups_the_ranks_and_gives_their_lines(trio):
    def stop_early():
        model = mlp(0)
        model(ones(4)).sum().backward()
        line = sys._getframe().f_lineno
        try:
            if get_rank() == 0:
                od.dist_statistics_scalar([1.0])
            else:
                od.avg_grads(model)
        except MismatchError as error:
            return str(error), line, current_communicator().calls

    message, line, number = agreed(trio, stop_early)
    assert re.sub(r"at \S*test_mismatch", "at test_mismatch", message) == (
        f"the ranks made different calls (collective number {number}):\n"
        f"  rank 0:    dist_statistics_scalar          at test_mismatch.py:{line + 3}\n"
        f"  ranks 1-2: avg_grads(4 tensors, float32)   at test_mismatch.py:{line + 5}\n"
        "Every rank must make the same calls in the same order. If a branch depends on\n"
        "local data, decide it with dist_any() or dist_avg()."
    )


def differences():
    """Yield pairs of calls that differ. Each call comes with the text that must describe it."""

    def call(text, function, *arguments):
        return text, lambda: function(*arguments)

    def sgd(*shape):
        return torch.optim.SGD([nn.Parameter(ones(shape))])

    def with_grad(*shape):
        model = nn.Linear(*shape)
        model(ones(shape[0])).sum().backward()
        return model

    three = call("dist_sum(float32, shape (3,))", od.dist_sum, ones(3))
    for other in [
        call("dist_sum(float32, shape (5,))", od.dist_sum, ones(5)),
        call("dist_sum(float32, shape (400000,))", od.dist_sum, ones(400_000)),
        call("dist_sum(int32, shape (3,))", od.dist_sum, ones(3).int()),
        call("dist_sum(float16, shape (3,))", od.dist_sum, ones(3).half()),
        call("dist_sum(float64, shape ())", od.dist_sum, 1.0),
        call("dist_sum(float64, shape (0,))", od.dist_sum, []),
        call("dist_max(float32, shape (3,))", od.dist_max, ones(3)),
        call("dist_avg(float32, shape (3,))", od.dist_avg, ones(3)),
        call("broadcast(float32, shape (3,), src=1)", od.broadcast, ones(3), 1),
        call("barrier", od.barrier),
        call("all_gather_object", od.all_gather_object, bytes(2_000_000)),
    ]:
        yield three, other
    for function, first, second in [
        (od.dist_sum, ("shape (2, 3)", ones(2, 3)), ("shape (3, 2)", ones(3, 2))),
        (od.dist_avg, ("())", 1.0), ("weighted", 1.0, 1)),
        (od.dist_cat, ("(1, 2)", ones(1, 2)), ("(1, 3)", ones(1, 3))),
        (od.dist_cat, ("float32", ones(1)), ("int32", ones(1).int())),
        (od.all_reduce, ("op=sum", ones(1)), ("op=max", ones(1), od.ReduceOp.MAX)),
        (od.broadcast, ("src=0", ones(1), 0), ("src=1", ones(1), 1)),
        (od.reduce, ("dst=0", ones(1), 0), ("dst=1", ones(1), 1)),
        (od.broadcast_object, ("src=0", 1, 0), ("src=1", 1, 1)),
        (
            od.avg_grads,
            ("0 is float32, shape (3, 2)", with_grad(2, 3)),
            ("(2, 3)", with_grad(3, 2)),
        ),
        (od.avg_grads, ("2 tensors", with_grad(2, 3)), ("4 tensors", mlp(0))),
        (od.avg_grads, ("float32)", mlp(0)), ("weighted", mlp(0), 0)),
        (od.sync_params, ("float32", mlp(0)), ("float64", mlp(0).double())),
        (od.check_synced, ("(1,)", ones(1)), ("(2,)", ones(2))),
        (od.sync_optimizer, ("(1,)", sgd(1)), ("(2,)", sgd(2))),
    ]:
        yield call(first[0], function, *first[1:]), call(second[0], function, *second[1:])
    yield call("dist_any", od.dist_any, True), call("dist_all", od.dist_all, True)


def test_every_difference_is_named_whichever_rank_has_it(several):
    def check(size):
        for (usual_text, usual), (odd_text, odd) in differences():
            for odd_rank in range(1, size):
                rows = mismatch(*(odd if rank == odd_rank else usual for rank in range(size)))
                assert len(rows) == 2 and all("test_mismatch.py:" in row for row in rows)
                assert usual_text in rows[0] and odd_text in rows[1]
                assert rows[1].startswith(f"rank {odd_rank}: ")

    several.run(check, several.size)


def test_a_difference_is_shown_even_if_a_third_rank_makes_another_call(trio):
    def rows():
        return mismatch(od.barrier, lambda: od.sync_params([ones(1), ones(get_rank())]))

    _, second, third = agreed(trio, rows)
    assert "tensor 1 is float32, shape (1,)" in second and "shape (2,)" in third


def test_nothing_is_written_even_if_only_the_last_tensor_differs(several):
    def check(size):
        odd = get_rank() == size - 1

        def build():
            params = [noise(get_rank(), 1_100_000), noise(get_rank(), 2, 3).t(), ones(3), ones(2)]
            params[-1] = ones(2 + odd, dtype=torch.float64)
            params = nn.ParameterList(params)
            for param in params:
                param.grad = param.detach().clone()
            params[2].grad = own(None, ones(3))
            params.register_buffer("count", torch.tensor(get_rank()))
            return params

        model, before = build(), build()
        for call in (od.avg_grads, od.avg_params, od.sync_params):
            mismatch(lambda call=call: call(model))
        counters = [noise(get_rank(), 3), zeros(1 + odd, dtype=torch.int64)]
        mismatch(lambda: od.avg_params(counters))
        assert_same(counters[0], noise(get_rank(), 3))
        assert_same(model.state_dict(), before.state_dict())
        assert_same(grads(model), grads(before))

    several.run(check, several.size)


def test_a_call_that_one_rank_rejected_cannot_shift_later_calls(several):
    def rows():
        if get_rank() == 1:
            with pytest.raises(TypeError):
                od.dist_sum(None)
        return mismatch(lambda: od.dist_sum(1.0))

    usual, odd = agreed(several, rows)
    assert odd.startswith("rank 1:") and "after 1 call that raised there" in odd
    assert "raised" not in usual


def test_a_second_thread_cannot_start_a_collective_while_one_runs(pair, tmp_path):
    refused = tmp_path / "refused"

    def wait_for(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    @pair.run
    def _():
        if get_rank() == 0:
            sums, group = [], current_communicator()
            calls = group.calls
            thread = threading.Thread(target=lambda: sums.append(od.dist_sum(1).item()))
            thread.start()
            wait_for(lambda: group.calls > calls)
            with pytest.raises(od.OmnidistError, match="another collective runs"):
                od.barrier()
            refused.touch()
            thread.join()
            assert sums == [2]
        else:
            wait_for(refused.exists)
            assert od.dist_sum(1).item() == 2
        assert "after 1 call that raised" in mismatch(od.barrier)[0]


def test_strict_mode_tells_equal_calls_apart_by_their_lines(pair):
    @pair.run
    def _():
        calls = [
            lambda: od.avg_grads(mlp(0)),
            lambda: od.avg_grads(mlp(1)),
        ]
        own(*calls)()
        group = current_communicator()
        usual, group.settings = group.settings, replace(group.settings, strict=True)
        try:
            assert len(mismatch(*calls)) == 2
            assert od.dist_sum(own(1, 0.5)).item() == 1.5
        finally:
            group.settings = usual
