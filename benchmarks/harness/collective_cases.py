"""The calls that benchmarks/collectives.py times. Every contender's result is checked first."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import omnidist
from harness import alternatives
from harness.report import Row
from harness.timing import Step

NETWORKS = [(17, 64, 64, 6), (376, 256, 256, 17), (3136, 512, 128, 6)]
SWEEP_BYTES = [4 * 4**power for power in range(14)]  # up to 256 MiB
GROWTH = [(10, 256), (100, 256), (1000, 256), (10, 10**5), (10, 10**6), (10, 10**7)]

Case = tuple[Row, dict[str, Step]]  # what is timed, and the contenders, with omnidist first


def mlp(widths: tuple[int, ...]) -> nn.Module:
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def gradients(with_mpi: bool, with_gloo: bool) -> Iterator[Case]:
    for widths in NETWORKS:
        model = mlp(widths)
        grads = _give_gradients(model)
        steps: dict[str, Step] = {"omnidist": partial(omnidist.avg_grads, model)}
        if with_mpi:
            steps["fused MPI"] = alternatives.fused(model, "mpi")
            steps["MPI per parameter"] = alternatives.mpi_per_parameter(model)
        if with_gloo:
            steps["fused gloo"] = alternatives.fused(model, "gloo")
            steps["gloo per parameter"] = alternatives.gloo_per_parameter(model)
        _check_means(steps, grads)
        # A library's best case: every .grad is a view of one buffer, so nothing is copied.
        flat = torch.empty(sum(grad.numel() for grad in grads))
        if with_gloo:
            steps["zero-copy gloo"] = alternatives.in_place_mean(flat, "gloo")
            _check_means({"gloo": steps["zero-copy gloo"]}, [flat])
        if with_mpi:
            steps |= _mpi_means("zero-copy MPI", flat)
        yield {"call": "avg_grads, " + "-".join(map(str, widths))}, steps


def scalars(with_mpi: bool, with_gloo: bool) -> Iterator[Case]:
    rank, size = omnidist.get_rank(), omnidist.world_size()
    number = rank + 0.5
    pooled = np.random.default_rng(0).standard_normal((size, 1000), np.float32)
    values = pooled[rank]
    means: dict[str, Step] = {"omnidist": partial(omnidist.dist_avg, number)}
    moments: dict[str, Step] = {"omnidist": partial(omnidist.dist_statistics_scalar, values, True)}
    if with_mpi:
        means["MPI"] = partial(alternatives.mpi_mean, number)
        moments["MPI"] = partial(alternatives.mpi_statistics, values)
    if with_gloo:
        means["gloo"] = partial(alternatives.gloo_mean, number)
        moments["gloo"] = partial(alternatives.gloo_statistics, values)
    expected = [pooled.mean(), pooled.std(), pooled.min(), pooled.max()]
    for name, steps, right in (
        ("dist_avg, a number", means, size / 2),
        ("dist_statistics_scalar, 1,000 values", moments, expected),
    ):
        for step in steps.values():
            result: Any = step()
            np.testing.assert_allclose(np.asarray(result), right, atol=1e-5)
        if with_mpi and steps is means:
            total = np.zeros(1)
            steps["bare MPI"] = partial(
                alternatives.mpi().COMM_WORLD.Allreduce, np.array([number]), total
            )
            steps["bare MPI"]()
            assert total == size**2 / 2
        yield {"call": name}, steps


def narrow_gradients() -> Iterator[Case]:
    """MPI has no bfloat16, so it adds a float32 copy of one flat buffer."""
    model = mlp(NETWORKS[0]).bfloat16()
    grads = _give_gradients(model)
    flat = torch.empty(sum(grad.numel() for grad in grads), dtype=torch.bfloat16)
    mean = alternatives.in_place_mean(wide := flat.float(), "mpi")

    def by_mpi() -> None:
        wide.copy_(flat)
        mean()
        flat.copy_(wide)

    ours: dict[str, Step] = {"omnidist": partial(omnidist.avg_grads, model)}
    theirs: dict[str, Step] = {"zero-copy MPI": by_mpi}
    _check_means(ours, grads)
    _check_means(theirs, [flat])
    yield {"call": f"avg_grads in bfloat16, {'-'.join(map(str, NETWORKS[0]))}"}, ours | theirs


def gathers() -> Iterator[Case]:
    """Plain "MPI" converts the tensor, as a caller must. "Bare MPI" has arrays ready for it."""
    world, size = alternatives.mpi().COMM_WORLD, omnidist.world_size()
    own, joined = torch.full([1000], float(omnidist.get_rank())), torch.zeros(size, 1000)
    source, target, items = own.numpy(), joined.numpy(), list(joined)
    right, on_root = torch.arange(float(size))[:, None], items if omnidist.is_master() else None
    count, counts = np.zeros(1, "i"), np.zeros(size, "i")

    def cat_by_mpi() -> torch.Tensor:
        count[0] = len(array := own.numpy())
        world.Allgather(count, counts)
        world.Allgatherv(array, [result := np.empty(sum(lengths := counts.tolist()), "f"), lengths])
        return torch.from_numpy(result)

    def cat_of_equal_lengths() -> torch.Tensor:
        world.Allgather(source, result := np.empty(size * 1000, "f"))
        return torch.from_numpy(result)

    cases: dict[str, list[Step]] = {
        "dist_cat": [partial(omnidist.dist_cat, own), cat_by_mpi, cat_of_equal_lengths],
        "gather": [
            partial(omnidist.gather, own, on_root),
            lambda: world.Gather(own.numpy(), target),
            partial(world.Gather, source, target),
        ],
        "all_gather": [
            partial(omnidist.all_gather, items, own),
            lambda: world.Allgather(own.numpy(), target),
            partial(world.Allgather, source, target),
        ],
    }
    for name, steps in cases.items():
        for step in steps:
            joined.fill_(-1)
            result: Any = step()
            result = joined if result is None else result.view(size, -1)
            assert (result == right).all() or (name == "gather" and not on_root)
        yield (
            {"call": f"{name}, 4 KB"},
            dict(zip(["omnidist", "MPI", "bare MPI"], steps, strict=True)),
        )


def objects() -> Iterator[Case]:
    from mpi4py.util import pkl5  # It sends arrays out of band, without copying into the pickle.

    rank, size = omnidist.get_rank(), omnidist.world_size()
    array = np.full(10**6, rank, np.float32)
    world = alternatives.mpi().COMM_WORLD
    worlds = {"MPI": world, "MPI with pkl5": pkl5.Intracomm(world)}
    for ours, theirs, right in (
        (omnidist.broadcast_object, "bcast", 0),
        (omnidist.all_gather_object, "allgather", np.arange(size)[:, None]),
    ):
        steps: dict[str, Step] = {"omnidist": partial(ours, array)}
        steps |= {name: partial(getattr(each, theirs), array) for name, each in worlds.items()}
        for step in steps.values():
            assert (np.asarray(step()) == right).all()
        yield {"call": f"{ours.__name__}, a 4 MB array"}, steps


def sweep(with_gloo: bool, lengths: list[int] = SWEEP_BYTES) -> Iterator[Case]:
    for length in lengths:
        tensor = torch.empty(length // 4)
        steps: dict[str, Step] = {"omnidist": partial(omnidist.avg_tensor, tensor)}
        if with_gloo:
            steps["gloo"] = alternatives.in_place_mean(tensor, "gloo")
        _check_means(steps, [tensor])
        steps |= _mpi_means("MPI", tensor)
        if with_gloo:  # Only rank 0 copies, so it has all of the memory bandwidth.
            copy = partial(np.copyto, np.ones_like(tensor.numpy()), tensor.numpy())
            steps["memcpy"] = copy if omnidist.is_master() else lambda: None
        yield {"bytes": length}, steps


def growth() -> Iterator[Case]:
    for tensors, elements in GROWTH:
        model = nn.ParameterList(nn.Parameter(torch.empty(elements)) for _ in range(tensors))
        grads = _give_gradients(model)
        steps: dict[str, Step] = {"omnidist": partial(omnidist.avg_grads, model)}
        about = {"tensors": tensors, "parameters": tensors * elements}
        about["omnidist's extra memory, KiB"] = _peak_growth(steps["omnidist"])
        steps["fused MPI"] = alternatives.fused(model, "mpi")
        _check_means(steps, grads)
        yield about, steps | _mpi_means("zero-copy MPI", torch.empty(tensors * elements))


def _mpi_means(name: str, flat: torch.Tensor) -> dict[str, Step]:
    """Return two ways to average with MPI. Which is quicker depends on the library and the size."""
    steps = {
        f"{name}, in place": alternatives.in_place_mean(flat, "mpi"),
        f"{name}, two buffers": alternatives.mpi_mean_by_second_buffer(flat),
    }
    _check_means(steps, [flat])
    return steps


def _give_gradients(model: nn.Module) -> list[torch.Tensor]:
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    return alternatives.gradients(model)


def _check_means(steps: dict[str, Step], tensors: list[torch.Tensor]) -> None:
    mean = (omnidist.world_size() + 1) / 2
    for step in steps.values():
        for tensor in tensors:
            tensor.fill_(omnidist.get_rank() + 1)
        step()
        for tensor in tensors:
            np.testing.assert_allclose(torch.aminmax(tensor.float()), mean, rtol=1e-6)


def _peak_growth(step: Step) -> int:
    """Return how many KiB the first call adds to peak resident memory, shared memory included."""

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = peak()
    step()
    return int(omnidist.dist_max(peak() - before))
