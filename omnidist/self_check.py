"""Implements `python -m omnidist`, which starts ranks, checks their results and times them."""

import argparse
import importlib.metadata
import importlib.util
import platform
import socket
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

import omnidist
from omnidist.errors import name_ranks
from omnidist.launcher import mpirun
from omnidist.runtime.lifecycle import joined_world
from omnidist.system import cpus

_DEFAULT_RANKS = 2
_LARGE_ELEMENTS = 1_000_003  # is sent in several chunks, the last partial; enough to use NCCL
_TIMING_SECONDS = 0.25


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m omnidist",
        description="Check that omnidist works here: show the ranks' placement, verify their "
        "collectives and messages, and measure the latency. Run it alone, or under torchrun, srun "
        "or mpirun.",
        epilog="To run a program that uses mpi4py, see python -m omnidist mpirun --help.",
    )
    parser.add_argument(
        "-n",
        type=_parse_rank_count,
        metavar="N",
        help=f"the number of ranks, or auto (default: the launcher's, else {_DEFAULT_RANKS})",
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:N or mps")
    parser.add_argument("--version", action="version", version=f"omnidist {_version()}")
    options = parser.parse_args(arguments)
    if options.n is None:
        options.n = "auto" if omnidist.world_size() > 1 else _DEFAULT_RANKS
    try:
        if omnidist.fork(options.n, device=options.device):
            return 0
    except (ValueError, omnidist.OmnidistError) as error:
        print(f"omnidist: {error}", file=sys.stderr)
        return 1

    _show_group()
    if faults := _find_wrong_results():
        if omnidist.is_master():
            print(f"omnidist: WRONG RESULTS: {'; '.join(faults)}", file=sys.stderr, flush=True)
        omnidist.barrier()  # Rank 0 must print first: a rank that fails ends the others.
        return 1
    _print_once("results:   right on every rank")
    _show_latency()
    return 0


def _parse_rank_count(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"must be a number from 1 up, or auto, not {text!r}")
    return text if text == "auto" else int(text)


def _version() -> str:
    try:
        return importlib.metadata.version("omnidist-rl")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _print_once(text: str) -> None:
    omnidist.print_once(text, flush=True)


def _show_group() -> None:
    world = joined_world()
    placement, group = world.placement, world.communicator
    own = {
        "rank": placement.rank,
        "host": socket.gethostname(),
        "node": placement.node_rank,
        "local rank": f"{placement.local_rank} of {placement.local_size}",
        "usable cores": cpus.count_usable(),
        "threads": torch.get_num_threads(),
        "visible GPUs": torch.cuda.device_count(),
        "device": omnidist.get_device(),
    }
    rows = [list(own), *omnidist.all_gather_object([str(item) for item in own.values()])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    _print_once(
        f"omnidist {_version()}, torch {torch.__version__}, Python {platform.python_version()}\n"
    )
    for row in rows:
        _print_once("  ".join(map(str.ljust, row, widths)).rstrip())
    _print_once(f"\nlauncher:  {placement.launcher}")
    _print_once(f"transport: {group.transport.name}, because {world.transport_reason}")
    if router := world.peers and world.peers.detector.router:
        links = {"shared memory": len(router.local_ranks) > 1, "ZeroMQ": router.zmq_link}
        _print_once(f"messages:  by {' and '.join(name for name in links if links[name])}")
    if omnidist.get_device().type != "cpu" and placement.size > 1:
        how = "large tensors go by NCCL" if group.nccl else "through host memory"
        _print_once(f"devices:   {how}")
    _print_once(f"mpi4py:    {_which_mpi4py()}")


def _which_mpi4py() -> str:
    spec = importlib.util.find_spec("mpi4py")
    if spec and spec.origin and Path(spec.origin).is_relative_to(mpirun.SHIM):
        return "omnidist's shim"
    found = "the real one" if spec else "none"
    return f"{found}; under `python -m omnidist mpirun`, omnidist's shim"


def _find_wrong_results() -> list[str]:
    """Return which calls went wrong on which ranks. Values are small integers: sums are exact."""
    rank, size, device = omnidist.get_rank(), omnidist.world_size(), omnidist.get_device()
    total = size * (size - 1) // 2
    pattern = (torch.arange(_LARGE_ELEMENTS) % 251).float().to(device)
    param = nn.Parameter(pattern + rank)
    param.grad = pattern + 2 * rank
    omnidist.avg_grads(param)
    omnidist.sync_params(param, src=size - 1)
    right = {
        "dist_sum": omnidist.dist_sum(rank).item() == total,
        "dist_cat": omnidist.dist_cat([rank]).tolist() == list(range(size)),
        "avg_grads": torch.allclose(param.grad, pattern + (size - 1), rtol=1e-4, atol=0),
        "sync_params": torch.equal(param, pattern + (size - 1)),
        **_verify_messages(pattern),
    }
    verdicts = omnidist.all_gather_object(right)
    return [
        f"{name} on {name_ranks(wrong)}"
        for name in right
        if (wrong := [peer for peer, verdict in enumerate(verdicts) if not verdict[name]])
    ]


def _verify_messages(pattern: torch.Tensor) -> dict[str, bool]:
    rank, size = omnidist.get_rank(), omnidist.world_size()
    omnidist.send({"values": pattern + rank}, (rank + 1) % size)
    message = omnidist.recv()
    right = {"send": torch.equal(message.value["values"], pattern + (rank - 1) % size)}
    tensor = torch.zeros_like(pattern)
    with omnidist.Queue() as queue, omnidist.PublishedParams(tensor) as params:
        queue.put(rank)
        if rank == 0:
            tensor += pattern
            params.publish()
        right["Queue"] = rank > 0 or sorted(queue.get() for _ in range(size)) == list(range(size))
        right["PublishedParams"] = params.refresh(at_least=1) == 1 and torch.equal(tensor, pattern)
    return right


def _send_number_to_next_rank() -> None:
    omnidist.send(1.0, (omnidist.get_rank() + 1) % omnidist.world_size())
    omnidist.recv()


def _show_latency() -> None:
    model = nn.Sequential(nn.Linear(17, 64), nn.Linear(64, 64), nn.Linear(64, 6))
    for param in model.to(omnidist.get_device()).parameters():
        param.grad = torch.ones_like(param)
    number = _median_seconds(lambda: omnidist.dist_avg(1.0))
    gradients = _median_seconds(lambda: omnidist.avg_grads(model))
    message = _median_seconds(_send_number_to_next_rank)
    _print_once(f"latency:   {number * 1e6:,.1f} us for dist_avg of a number")
    _print_once(f"           {gradients * 1e6:,.1f} us for avg_grads of a 17-64-64-6 MLP")
    _print_once(f"           {message * 1e6:,.1f} us for send and recv of a number")


def _median_seconds(step: Callable[[], object]) -> float:
    """Time `step` repeatedly on every rank, and return the largest of the ranks' medians."""
    seconds: list[float] = []
    while omnidist.dist_all(sum(seconds) < _TIMING_SECONDS):
        for _ in range(20):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
    return omnidist.dist_max(statistics.median(seconds)).item()
