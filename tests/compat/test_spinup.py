"""Spinning Up's names, called as its algorithms and its logger call them."""

from collections import Counter

import numpy as np
import pytest
import torch

import omnidist
from omnidist.compat import spinup


def test_results_are_numpy_float32(pool):
    def work():
        own = spinup.proc_id() + 1
        array = np.array([[own, -own]], np.float32)
        results = [
            spinup.mpi_sum(own),
            spinup.mpi_avg(own / 2),
            spinup.mpi_sum([own, 0.5]),
            spinup.mpi_avg(array),
            spinup.mpi_avg(torch.full((2,), float(own), requires_grad=True)),
            spinup.mpi_op(array, "min"),
            spinup.mpi_op(np.float64(own), omnidist.ReduceOp.MAX),
            spinup.mpi_sum(np.ones(2, np.int32 if own == 1 else np.float32)),
            spinup.mpi_sum(np.empty((0, 3))),
        ]
        assert array.tolist() == [[own, -own]]
        assert spinup.num_procs() == n
        return results

    n = pool.size
    total, mean = n * (n + 1) / 2, (n + 1) / 2
    expected = [total, mean / 2, [total, n / 2], [[mean, -mean]], [mean] * 2, [[1, -n]], n, [n, n]]
    for results in pool.run(work):
        for result, right in zip(results, [*expected, np.empty((0, 3))], strict=True):
            assert type(result) is (np.ndarray if np.ndim(right) else np.float32)
            np.testing.assert_array_equal(result, np.float32(right), strict=True)


def test_a_complex_sum_keeps_its_imaginary_part(pool):
    assert set(pool.run(spinup.mpi_sum, 1 + 2j)) == {pool.size * (1 + 2j)}


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.from_numpy])
def test_statistics_pool_uneven_samples(pool, convert):
    parts = [np.random.default_rng(n).normal(3, 2, n) for n in (5, 0, 8)[: pool.size]]

    def work():
        own = convert(parts[spinup.proc_id()])
        return spinup.mpi_statistics_scalar(own), spinup.mpi_statistics_scalar(own, True)

    pooled = np.concatenate(parts)
    for two, four in pool.run(work):
        assert two == four[:2]
        assert {type(item) for item in two + four} == {np.float32}
        assert four == pytest.approx([pooled.mean(), pooled.std(), pooled.min(), pooled.max()])


def test_broadcast_writes_in_place(pool):
    def work():
        own, root = spinup.proc_id(), spinup.num_procs() - 1
        grid, text = np.arange(6).reshape(3, 2) + 10 * own, np.array(f"r{own}")
        tensor = torch.tensor([own])
        for target in grid[::-1, 0], text, tensor, np.empty((0, 2)):
            assert spinup.broadcast(target, root=root) is None
        first = np.full(2, own, np.float32)
        spinup.broadcast(first)
        return grid.T.tolist(), text.item(), tensor.item(), first.tolist()

    root = pool.size - 1
    for rank, result in enumerate(pool.run(work)):
        columns = [[10 * root + k for k in (0, 2, 4)], [10 * rank + k for k in (1, 3, 5)]]
        assert result == (columns, f"r{root}", root, [0, 0])


def test_bad_input_cannot_shift_the_pairing_of_calls(pair):
    def work():
        own = spinup.proc_id()
        with pytest.raises(omnidist.MismatchError, match=r"(?s)\(2,\).*\(3,\)"):
            spinup.broadcast(np.zeros(2 + own))
        for bad, kind, text in (
            (lambda: spinup.mpi_sum("one"), TypeError, "str"),
            (lambda: spinup.broadcast([1.0]), TypeError, "broadcast_object"),
            (lambda: spinup.broadcast(np.broadcast_to(1, 2)), ValueError, "read-only"),
            (lambda: spinup.broadcast(np.ones(1), root=2), ValueError, "root"),
        ):
            if own:
                with pytest.raises(kind, match=text):
                    bad()
            with pytest.raises(omnidist.MismatchError):
                spinup.mpi_sum(1)
        return spinup.mpi_sum(1)

    assert pair.run(work) == [2, 2]


def test_msg_has_spinning_ups_format(capsys):
    spinup.msg([1, 2], string="losses")
    assert capsys.readouterr().out == "Message from 0: losses \t [1, 2]\n"


@pytest.mark.parametrize("n", [1, 0])
def test_mpi_fork_of_one_returns(monkeypatch, n):
    monkeypatch.setattr("omnidist.launcher.fork._happened", Counter())
    assert spinup.mpi_fork(n) is None
    assert spinup.num_procs() == 1


def test_a_script_in_spinning_ups_style(jobs):
    script = """
        from omnidist.compat.spinup import *
        mpi_fork(2)
        assert "mpi4py" not in sys.modules
        setup_pytorch_for_mpi()
        net = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(net.weight, proc_id() + 5)
        sync_params(module=net)
        net(torch.tensor([proc_id() + 1.0])).backward()
        mpi_avg_grads(module=net)

        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        ops = [float(mpi_op(proc_id() + 2, op=op)) for op in (MPI.SUM, MPI.MIN, MPI.MAX, MPI.PROD)]
        report([num_procs(), net.weight.item(), net.weight.grad.item(), ops])
    """
    # No third report: the parent exits inside mpi_fork.
    assert jobs.run(script).succeeded() == [[2, 5, 1.5, [5, 2, 3, 6]]] * 2
