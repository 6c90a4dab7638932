"""Small mpi4py programs that run on any `MPI` module. Each step returns what it has received."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from harness.timing import Step


def on_buffers(mpi: Any, comm: Any, length: int) -> dict[str, Step]:
    """Return a step for each call on buffers. Each rank contributes `length` bytes."""
    own = np.full(length // 4, comm.rank + 1, np.float32)
    result, everyones = np.zeros_like(own), np.tile(own, comm.size)
    swapped, counts = np.zeros_like(everyones), [own.size] * comm.size

    def filling(buffer: Any, call: Callable[..., object], *arguments: object) -> Step:
        def step() -> object:
            call(*arguments)
            return buffer

        return step

    def there_and_back() -> object:
        if comm.rank == 0:
            comm.Send(own, 1)
            comm.Recv(result, 1)
        elif comm.rank == 1:
            comm.Recv(result, 0)
            comm.Send(own, 0)
        return result

    def round_the_ring() -> object:
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        mpi.Request.Waitall([comm.Irecv(result, before), comm.Isend(own, after)])
        return result

    zeros = np.zeros_like(own)  # Zeros stay finite, however often they are added up.
    shared = own.copy()
    return {
        "Allreduce": filling(result, comm.Allreduce, own, result),
        "Allreduce in place": filling(zeros, comm.Allreduce, mpi.IN_PLACE, zeros),
        "Reduce": filling(result, comm.Reduce, own, result),
        "Bcast": filling(shared, comm.Bcast, shared),
        "Gather": filling(swapped, comm.Gather, own, swapped),
        "Gatherv": filling(swapped, comm.Gatherv, own, [swapped, counts]),
        "Allgather": filling(swapped, comm.Allgather, own, swapped),
        "Scatter": filling(result, comm.Scatter, everyones, result),
        "Alltoall": filling(swapped, comm.Alltoall, everyones, swapped),
        "Send, Recv": there_and_back,
        "Isend, Irecv": round_the_ring,
    }


def on_objects(comm: Any, value: object) -> dict[str, Step]:
    def there_and_back() -> object:
        if comm.rank == 0:
            comm.send(value, 1)
            return comm.recv(source=1)
        if comm.rank == 1:
            comm.send(comm.recv(source=0), 0)
        return None

    return {
        "allreduce": partial(comm.allreduce, value),
        "bcast": partial(comm.bcast, value),
        "gather": partial(comm.gather, value),
        "allgather": partial(comm.allgather, value),
        "scatter": partial(comm.scatter, [value] * comm.size),
        "send, recv": there_and_back,
    }


def without_data(comm: Any) -> dict[str, Step]:
    return {
        "Barrier": comm.Barrier,
        "Iprobe": comm.Iprobe,
        "Dup, Free": lambda: comm.Dup().Free(),
    }
