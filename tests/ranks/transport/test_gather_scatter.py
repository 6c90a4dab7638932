"""`gather`, `scatter`, `reduce` and checkpoints bring each rank only what it is meant to get."""

import pytest
import torch

import omnidist as od
from omnidist import get_rank, world_size
from omnidist.transport.collective import gloo, shm
from support.ranks import assert_same, laid_out, linux, own, peak_growth_mib

MIB = 1 << 20


def ramp(rank, count):
    return torch.arange(count, dtype=torch.float32) % 251 + rank


def check_every_root_and_size():
    rank, ranks = get_rank(), range(world_size())
    for length in 0, 4, 5000, shm.CHUNK_BYTES + 4, gloo.PIECE_BYTES + 4:
        count = length // 4
        for root in ranks:
            layout = ["plain", "stepped"][(rank + root) % 2]
            mine = laid_out(ramp(rank, count), layout)
            items = [laid_out(torch.zeros(count), layout) for _ in ranks] if rank == root else None
            od.gather(mine, items, root)
            if items:
                assert_same(items, [ramp(each, count) for each in ranks])
                items.reverse()
            od.scatter(mine, items, root)
            assert_same(mine, ramp(ranks[-1] - rank, count))
            od.reduce(mine, root)
            total = sum(ramp(each, count) for each in ranks)
            assert_same(mine, total if rank == root else ramp(ranks[-1] - rank, count))


def test_every_root_and_size(several):
    several.run(check_every_root_and_size)


def test_every_root_and_size_on_four_ranks(four):
    four.run(check_every_root_and_size)


def test_a_mismatch_writes_nothing(trio):
    @trio.run
    def _():
        mine = torch.ones(own(3, 3, 4))
        items = [torch.zeros_like(mine) for _ in range(3)] if get_rank() == 0 else None
        for call, arguments in (od.gather, (items, 0)), (od.scatter, (items, 0)), (od.reduce, (0,)):
            with pytest.raises(od.MismatchError, match=r"shape \(4,\)"):
                call(mine, *arguments)
        assert mine.eq(1).all() and not any(item.any() for item in items or ())


def test_the_roots_tensor_may_be_one_of_its_list(trio):
    @trio.run
    def _():
        rank = get_rank()
        items = [ramp(10, 2), ramp(20, 2), ramp(30, 2)] if rank == 0 else None
        od.scatter(mine := items[1] if items else torch.zeros(2), items)
        assert_same(mine, ramp(10 * (rank + 1), 2))
        od.gather(items[2] if items else mine, items)
        if items:
            assert_same(items, [ramp(30, 2), ramp(20, 2), ramp(30, 2)])


def test_autograd_sees_a_reduce_as_a_write_only_on_the_root(pair):
    @pair.run
    def _():
        x = torch.ones(2, requires_grad=True)
        y = (x * x).sum()
        od.reduce(x, 0)
        od.reduce(own(torch.ones(3), torch.ones(1).expand(3)), 0)
        if get_rank() == 0:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.backward()
        else:
            y.backward()


@pytest.mark.slow
@linux
def test_memory_on_the_other_ranks_does_not_grow_with_the_roots_data(trio, tmp_path):
    @trio.run
    def _():
        root, path = get_rank() == 2, tmp_path / "checkpoint.pt"
        mine = torch.ones(8 * MIB)  # 32 MiB
        items = [torch.ones(8 * MIB) for _ in range(3)] if root else None
        local = mine if get_rank() == 1 else None
        for call, is_bystander in (
            (lambda: od.gather(mine, items, 2), not root),
            (lambda: od.scatter(mine, items, 2), not root),
            (lambda: od.reduce(mine, 2), not root),
            (lambda: od.save_checkpoint(path, None, local), root),
            (lambda: od.load_checkpoint(path), root),
        ):
            grown = peak_growth_mib(call)
            assert grown < 16 or not is_bystander
