"""Programs that must give the same results under mpi4py on MPICH and under the mpi4py shim.

Each program is given the `MPI` module and yields its results, none of which depends on timing. Run
as a script, this file runs them under the real mpi4py, so it must not import torch.
"""

import array
import collections
import ctypes
import inspect
import itertools
import operator
import os
import pickle
import random
import socket
import sys
import time
import traceback
import zlib
from functools import partial
from pathlib import Path

import numpy as np

PROGRAMS = {}
SWEEPS = []  # the programs of thousands of calls, which take too long on every transport
KIB = 1024
# In bytes, on both sides of each length at which data starts to travel in another way.
SIZES = [0, *(n * KIB + step for n in (4, 32, 64, 256) for step in (-8, 0, 8)), 2304 * KIB + 8]
WHOLE = """SIGNED_CHAR UNSIGNED_CHAR SHORT UNSIGNED_SHORT INT UNSIGNED UNSIGNED_INT LONG
    UNSIGNED_LONG LONG_LONG UNSIGNED_LONG_LONG INT8_T INT16_T INT32_T INT64_T UINT8_T UINT16_T
    UINT32_T UINT64_T"""
FORTRANS = "INTEGER INTEGER1 INTEGER2 INTEGER4 INTEGER8 REAL REAL4 REAL8 DOUBLE_PRECISION"
COMPLEX = """C_COMPLEX C_FLOAT_COMPLEX C_DOUBLE_COMPLEX C_LONG_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX
    CXX_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX COMPLEX8 COMPLEX16"""
OPS_OF_TYPES = {
    WHOLE: "SUM PROD MIN MAX LAND LOR LXOR BAND BOR BXOR",
    f"FLOAT DOUBLE LONG_DOUBLE {FORTRANS}": "SUM PROD MIN MAX",
    COMPLEX: "SUM PROD",
    "BOOL C_BOOL CXX_BOOL": "LAND LOR LXOR",
}
PAIRS = {"SHORT": "h", "INT": "i", "LONG": "l", "FLOAT": "f", "DOUBLE": "d", "LONG_DOUBLE": "g"}
NUMBERS = np.tile(np.arange(1, 1010, dtype=np.int16), 1000)

Point = collections.namedtuple("Point", "x y")


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def sweep(function):
    SWEEPS.append(function.__name__)
    return program(function)


def comparable(value):
    """Return a key that is equal only for equal types and contents. Large data is checksummed."""
    if isinstance(value, np.ndarray):
        has_padding = value.dtype.char in "gGOV"
        data = (
            comparable(value.tolist())
            if has_padding or value.size <= 24
            else zlib.crc32(value.ravel())
        )
        layout = value.shape, value.flags.f_contiguous, value.flags.writeable
        return type(value).__name__, value.dtype.str, layout, data
    if isinstance(value, list | tuple):
        return type(value).__name__, *map(comparable, value)
    if isinstance(value, dict):
        return type(value).__name__, *map(comparable, value.items())
    if isinstance(value, bytes | bytearray) and len(value) > 64:
        return type(value).__name__, len(value), zlib.crc32(value)
    return f"{type(value).__name__} {value!r}"


def run_all(MPI, with_sweeps=True):
    """Return each program's yielded values with their line numbers, then its error, if any."""
    results = {}
    for name, function in PROGRAMS.items():
        if name in SWEEPS and not with_sweeps:
            continue
        steps, seen = function(MPI), results.setdefault(name, [])
        try:
            seen.extend((steps.gi_frame.f_lineno, comparable(value)) for value in steps)
            MPI.COMM_WORLD.Barrier()
        except Exception:
            seen.append(("failed", traceback.format_exc()))
    return results


def world(MPI):
    comm = MPI.COMM_WORLD
    return comm, comm.rank, comm.size


def ring(comm):
    """Return the next rank and the previous rank."""
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def ramp(count, rank, dtype="d"):
    return (np.resize(NUMBERS[:count], count) + 10 * rank).astype(dtype)


def blank(count, dtype="d"):
    return np.full(count, 99, dtype)


def status_fields(status):
    return status.source, status.tag, status.count


def poll(attempt, is_done=bool):
    while not is_done(result := attempt()):
        pass
    return result


def outcome(MPI, call, *args, **kwargs):
    """Return the call's result, or the class of its error if it raises."""
    try:
        return call(*args, **kwargs)
    except MPI.Exception as error:
        return "MPI.Exception", error.Get_error_class(), isinstance(error, RuntimeError)
    except Exception as error:
        return type(error).__name__


def pass_on(comm, sendbuf, recvbuf, status=None):
    after, before = ring(comm)
    comm.Sendrecv(sendbuf, after, 0, recvbuf, before, 0, status)


def each_collective(comm, count, dtype="d", form=lambda data: data):
    """Return the result of each buffer collective, with every buffer passed as `form(buffer)`."""
    rank, size, root, results = comm.rank, comm.size, comm.size - 1, {}
    comm.Bcast(form(results.setdefault("Bcast", ramp(count, rank, dtype))), root)
    for name, sent, room, options in [
        ("Gather", 1, size, {"root": root}),
        ("Gatherv", 1, size, {"root": root}),
        ("Allgather", 1, size, {}),
        ("Allgatherv", 1, size, {}),
        ("Scatter", size, 1, {"root": root}),
        ("Scatterv", size, 1, {"root": root}),
        ("Alltoall", size, size, {}),
        ("Reduce", 1, 1, {"root": root}),
        ("Allreduce", 1, 1, {}),
    ]:
        source, results[name] = ramp(sent * count, rank, dtype), blank(room * count, dtype)
        getattr(comm, name)(sendbuf=form(source), recvbuf=form(results[name]), **options)
        assert (source == ramp(sent * count, rank, dtype)).all(), name
    pass_on(comm, form(ramp(count, rank, dtype)), form(passed := blank(count, dtype)))
    return results, passed


class DLPackOnly:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


def as_tensor(data):
    """Return `data` as a tensor, or without torch as a DLPack object: mpi4py treats both alike."""
    torch = sys.modules.get("torch")
    return torch.from_numpy(data) if torch else DLPackOnly(data)


def as_narrow_floats(data, name, dlpack_kind):
    """Return a tensor of a float type that NumPy lacks, as a view of the integer array `data`."""
    if torch := sys.modules.get("torch"):
        return torch.from_numpy(data).view(getattr(torch, name))

    def export(stream=None):
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
        tensor = pointer(capsule := data.__dlpack__(), b"dltensor")
        ctypes.c_uint8.from_address(tensor + 20).value = dlpack_kind  # after data, device and ndim
        return capsule

    (given := DLPackOnly(data)).__dlpack__ = export
    return given


# ---- Objects ----


def through_each_collective(comm, value):
    """Yield the result of each object collective. `value(n)` makes the object numbered n."""
    rank, size, root = comm.rank, comm.size, comm.size - 1
    yield comm.bcast(obj=value(rank), root=root)
    yield comm.gather(sendobj=value(rank), root=root)
    yield comm.allgather(sendobj=value(rank))
    yield comm.scatter(sendobj=[value(n) for n in range(size)] if rank == root else None, root=root)
    yield comm.alltoall(sendobj=[value(rank * size + n) for n in range(size)])
    yield comm.sendrecv(value(rank), ring(comm)[0], source=ring(comm)[1])


@program
def small_objects(MPI):
    comm, rank, size = world(MPI)
    values = [None, True, 0, -(2**70), 2.5, 1j, "", "é", b"", b"x", [], (), {1: [None]}, {3}]
    values += [np.float32(2), np.array(7), np.empty((0, 3)), range(3), bytearray(b"ab")]
    values += [np.array([None, "a"]), collections.OrderedDict(a=1), ValueError("a"), Point(1, 2)]
    for at in range(len(values)):
        yield list(through_each_collective(comm, lambda n, at=at: values[(at - n) % len(values)]))
    yield comm.bcast(rank), comm.gather(rank), comm.reduce(rank), comm.barrier(), comm.Barrier()
    yield comm.scatter(n * n for n in range(size)), comm.scatter("abcde"[:size])
    yield comm.scatter(np.arange(2 * size).reshape(size, 2)), comm.alltoall(range(size))
    yield comm.scatter(None), comm.alltoall(None)
    yield comm.bcast(rank if rank == 0 else lambda: "never pickled", np.int64(0))


@sweep
def objects_of_every_size(MPI):
    comm = MPI.COMM_WORLD
    for length in SIZES:

        def value(n, length=length):
            return ramp(length // 8, n) if n % 2 == 0 else [bytes([n]) * (length // 2), n]

        yield list(through_each_collective(comm, value))
        yield comm.allreduce(ramp(length // 8, comm.rank)), comm.reduce(ramp(length // 8, 1))


def large_arrays(n):
    base = ramp(9000, n)
    frozen = base.copy()
    frozen.flags.writeable = False
    return {
        "twice": [base, {"again": base}],
        "read-only": frozen,
        "Fortran": np.asfortranarray(base.reshape(90, 100)),
        "strided": ramp(20_000, n)[::2],
        "swapped": base.astype(">f8"),
        "dates": base.astype("M8[s]"),
        "records": base.view(np.recarray),
        "others": [ramp(70_000, n, "?"), ramp(40_000, n, "e"), ramp(9000, n, "F").reshape(3, -1)],
        "long long": ramp(9000, n, "q"),
        "bytes": [bytes([n]) * 70_000, bytearray([n]) * 70_000],
    }


@program
def large_arrays_in_objects(MPI):
    for result in through_each_collective(MPI.COMM_WORLD, large_arrays):
        for each in result if isinstance(result, list) else filter(None, [result]):
            yield each.pop("dates").astype("q"), each.pop("records").__class__.__name__
            yield from each.items()
            yield each["twice"][0] is each["twice"][1]["again"], each["long long"].dtype.char
            yield each["twice"][0].flags.aligned
    frozen = large_arrays(0)["read-only"]
    yield list(through_each_collective(MPI.COMM_WORLD, lambda _: frozen))


@program
def results_are_copies(MPI):
    comm = MPI.COMM_WORLD
    for count in 3, 10_000:
        mine = ramp(count, comm.rank)
        results = list(through_each_collective(comm, lambda _, mine=mine: mine))
        results += comm.allreduce(mine), comm.reduce(mine), comm.allreduce(mine, MPI.PROD)
        arrays = [a for each in results for a in (each if isinstance(each, list) else [each])]
        for each in arrays:
            if each is not None:
                each += 1
        yield mine, arrays
    request = comm.isend(mine, ring(comm)[0])
    mine[:] = 0
    yield comm.recv(), request.wait()


@program
def reductions_of_objects(MPI):
    comm, rank, size = world(MPI)

    def both(value, op):
        return comm.allreduce(sendobj=value, op=op), comm.reduce(value, op=op, root=size - 1)

    for name in "SUM", "PROD", "MIN", "MAX", "LAND", "LOR":
        for value in rank, rank + 1.5, rank != 1, np.float32(rank + 2), np.array(rank + 2):
            yield name, both(value, getattr(MPI, name))
    for value in [rank], (rank,), str(rank), collections.Counter({rank % 2: 1}):
        yield both(value, MPI.SUM)
    for op in MPI.SUM, MPI.PROD:
        for dtype in "?", "b", "i", "l", "q", "e", "f", "d", "D", ">f8", "O":
            yield both(ramp(6, rank, dtype).reshape(2, 3), op)
        yield both(ramp(6, rank).reshape(2, 3).T, op), both(ramp(6, rank)[::2], op)
        yield both(np.empty((0, 2)), op)
        yield both(ramp(3, rank, "fdi"[rank % 3]), op), both(ramp(3, rank) if rank else 2, op)
        yield both(ramp(3, rank).reshape((3, 1) if rank else (1, 3)), op)
        yield both(ramp(3, rank, "ld"[rank % 2]), op)
    for op in MPI.MINLOC, MPI.MAXLOC:
        yield both((rank % 2, rank), op), both((1.5, -rank), op), both([-rank, "abcde"[rank]], op)
    yield both(str(rank), lambda x, y: x + y), both(rank, max), both({rank}, operator.or_)
    op = MPI.Op.Create(function=lambda x, y, datatype: [*x, *y] if datatype is None else None)
    yield both([rank], op), op.Is_commutative(), op([1], [2]), bool(op), op == MPI.SUM
    yield op.Free(), bool(op), op == MPI.OP_NULL
    yield MPI.SUM(1, 2), MPI.MAX(1, 2), MPI.LAND(1, 2), MPI.LOR(0, ""), MPI.SUM.is_commutative


@program
def another_pickle(MPI):
    comm, seen = MPI.COMM_WORLD, []

    def dumps(obj, *protocol):
        seen.append(protocol)
        return pickle.dumps(("wrapped", obj))

    try:
        MPI.pickle.__init__(dumps, lambda data: [*pickle.loads(data)])
        for value in None, 3, ramp(10_000, 1):
            yield list(through_each_collective(comm, lambda _, value=value: value))
        yield set(seen), MPI.pickle.PROTOCOL, MPI.pickle.loads(MPI.pickle.dumps(1))
        MPI.pickle.__init__(pickle.dumps, pickle.loads, 2)
        yield MPI.pickle.dumps(1), list(through_each_collective(comm, partial(ramp, 10_000)))
    finally:
        MPI.pickle.__init__()
    yield MPI.pickle.PROTOCOL, MPI.pickle.dumps([1])


# ---- Buffers ----


@sweep
def buffers_of_every_size(MPI):
    for length in SIZES:
        yield length, each_collective(MPI.COMM_WORLD, length // 8)
    for count in 0, 1, 4097, 70_001:
        yield [each_collective(MPI.COMM_WORLD, count, dtype) for dtype in "Bif"]


@program
def little_and_much_data(MPI):
    comm = MPI.COMM_WORLD
    yield each_collective(comm, 0), each_collective(comm, 3, "i"), each_collective(comm, 3, "D")
    yield each_collective(comm, 3, "f", as_tensor if comm.rank else np.asarray)
    yield each_collective(comm, 300_000, "f")
    yield list(through_each_collective(comm, lambda n: ramp(150_000 * (n % 2 == 0), n)))


@sweep
def kinds_of_buffer(MPI):
    comm, rank, size = world(MPI)
    for form in as_tensor, DLPackOnly:
        for dtype in "bBhilfdFD":
            yield each_collective(comm, 3, dtype, form)
        yield each_collective(comm, 0, "f", form), each_collective(comm, 20_000, "f", form)
        yield each_collective(comm, 4, "d", lambda a, form=form: [form(a), MPI.DOUBLE])
        yield each_collective(comm, 4, "d", lambda a, form=form: form(a.reshape(2, -1).T))
    yield each_collective(comm, 3, "f", memoryview)
    yield each_collective(comm, 3, "d", lambda a: (ctypes.c_double * a.size).from_buffer(a))
    yield each_collective(comm, 6, "d", lambda a: a.reshape(3, -1).T)
    yield each_collective(comm, 6, "d", lambda a: a.reshape(-1 if rank else (3, -1)))
    comm.Allgather(bytes([rank, 7]), gathered := bytearray(2 * size))
    comm.Allreduce(array.array("i", [rank, 7]), total := array.array("i", [0, 0]))
    comm.Allreduce(np.array(rank + 0.5), scalar := np.array(0.0))
    comm.Allreduce(np.float64(rank), from_scalar := blank(1))
    comm.Allreduce(np.frombuffer(ramp(2, rank).tobytes()), from_frozen := blank(2))
    comm.Allreduce(np.full(2, 100, "b"), wrapped := blank(2, "b"))
    yield gathered, total, scalar, from_scalar, from_frozen, wrapped
    askew = np.frombuffer(bytearray(41), "d", offset=1)
    askew[:] = ramp(5, rank)
    comm.Allreduce(MPI.IN_PLACE, [askew, MPI.DOUBLE])
    comm.Bcast([as_bytes := ramp(3, rank), MPI.FLOAT])
    comm.Bcast(data := bytearray(2) if rank else b"ab")
    yield askew, as_bytes, data


@program
def tensors_of_a_type_that_mpi_lacks_are_bytes(MPI):
    comm, rank, size = world(MPI)
    form = partial(as_narrow_floats, name="bfloat16", dlpack_kind=4)
    comm.Bcast(form(whole := ramp(4, rank, "h")), size - 1)
    comm.Bcast([form(part := ramp(4, rank, "h")), 2], size - 1)
    comm.Allgather(form(ramp(2, rank, "h")), form(each := blank(2 * size, "h")))
    pass_on(comm, form(ramp(3, rank, "h")), form(passed := blank(4, "h")), status := MPI.Status())
    yield whole, part, each, passed, status.count

    def add(x, y, datatype):
        assert datatype == MPI.BYTE
        np.frombuffer(y, "h")[:] += np.frombuffer(x, "h")

    comm.Allreduce(MPI.IN_PLACE, form(total := ramp(1, rank, "h")), MPI.Op.Create(add))
    yield total, outcome(MPI, comm.Allreduce, MPI.IN_PLACE, form(total))
    yield outcome(MPI, comm.Reduce, [form(total), MPI.BYTE], [form(blank(1, "h")), MPI.BYTE])


@sweep
def forms_of_a_list(MPI):
    comm, rank, size = world(MPI)
    for datatype in MPI.DOUBLE, "d", "f8":
        yield each_collective(comm, 2, "d", lambda a, datatype=datatype: [a, datatype])
        yield each_collective(comm, 2, "d", lambda a, datatype=datatype: (a, None, datatype))
    double = MPI.DOUBLE
    for rest in [
        *([2], [np.int64(2)], [0], [None], [2, double], [2, "d"], [2, None], [(2, 1)]),
        *([(2, 1), double], [(2, None), double], [2, 1, double], [2, 1, "d"], [2, None, None]),
    ]:
        sent, results = ramp(60, rank), [blank(60) for _ in range(7)]
        comm.Allreduce([sent, *rest], [results[0], *rest])
        pass_on(comm, (sent, *rest), (results[1], *rest))
        if rest != [None]:
            comm.Gather([sent, *rest], [results[2], *rest])
            comm.Allgather([sent, *rest], [results[3], *rest])
            comm.Scatter([sent, *rest], [results[4], *rest])
        comm.Alltoall([sent, *rest], [results[5], *rest])
        comm.Reduce([sent, *rest], [results[6], *rest])
        comm.Bcast([sent, *rest], size - 1)
        yield sent, results
    comm.Bcast([rest := ramp(5, rank), (None, 2), double])
    comm.Allgather([ramp(2, rank), MPI.BYTE], retyped := blank(2 * size))
    comm.Bcast([None, 0, MPI.INT])
    yield rest, retyped


@program
def forms_of_a_vector(MPI):
    comm, rank, size = world(MPI)
    uneven, double = [2, 0, 3, 1, 2][:size], MPI.DOUBLE
    backwards = [17, 13, 9, 5, 1][:size]
    for counts, rest in [
        (uneven, [uneven]),
        (uneven, [uneven, double]),
        (uneven, [np.array(uneven), "d"]),
        (uneven, [(uneven, backwards)]),
        (uneven, [(uneven, None), double]),
        (uneven, [uneven, backwards, double]),
        (uneven, [tuple(uneven), np.array(backwards, "i"), double]),
        (uneven, [uneven, None, double]),
        ([2] * size, [2]),
        ([2] * size, [2, double]),
        ([2] * size, [(2, 4), double]),
        ([2] * size, [2, backwards, double]),
        ([21 // size + (n < 21 % size) for n in range(size)], [double]),
    ]:
        mine, results = ramp(counts[rank], rank), [blank(21), blank(21), blank(counts[rank])]
        comm.Gatherv(mine, [results[0], *rest] if rank == 0 else None)
        comm.Allgatherv(mine, [results[1], *rest])
        comm.Scatterv([ramp(21, rank), *rest] if rank == 0 else None, results[2])
        yield results
    counts = [5, 300_000, 9000, 0, 70_000][:size]
    comm.Allgatherv(ramp(counts[rank], rank), [everything := blank(sum(counts)), counts])
    comm.Scatterv([everything, counts], share := blank(counts[rank]), size - 1)
    comm.Gatherv(share, [again := blank(sum(counts)), counts], size - 1)
    yield everything, share, again


@program
def in_place(MPI):
    comm, rank, size = world(MPI)
    for marker, count, dtype in itertools.product([MPI.IN_PLACE, None], [0, 3, 40_000], "dh"):
        root, seen = size // 2, []
        comm.Allreduce(marker, data := ramp(count, rank, dtype), MPI.MAX)
        seen.append(data)
        data = ramp(count, rank, dtype)
        comm.Reduce(*((marker, data) if rank == root else (data, None)), root=root)
        seen.append(data)
        for call in comm.Allgather, comm.Allgatherv, comm.Alltoall:
            call(marker, data := ramp(count * size, rank, dtype))
            seen.append(data)
        for gather, scatter in (comm.Gather, comm.Scatter), (comm.Gatherv, comm.Scatterv):
            data = ramp(count * (size if rank == root else 1), rank, dtype)
            gather(*((marker, data) if rank == root else (data, None)), root)
            seen.append(data.copy())
            data += 1
            scatter(*((data, marker) if rank == root else (None, data)), root)
            seen.append(data)
        yield seen


@sweep
def one_call_in_different_forms(MPI):
    """The C extension, if built, reads a bare array itself and leaves other forms to Python."""
    comm = MPI.COMM_WORLD
    for odd_one, count in itertools.product({0, comm.size - 1}, [0, 3, 600, 40_000]):
        is_odd = comm.rank == odd_one
        for form in DLPackOnly, as_tensor:
            yield each_collective(comm, count, "f", form if is_odd else np.asarray)
        for dtype in "di":
            sent = ramp(count + 1, comm.rank, dtype)
            given = [sent, count, 1, dtype] if is_odd else sent[1:]
            comm.Allreduce(given, total := blank(count, dtype))
            comm.Allgather(given, each := blank(count * comm.size, dtype))
            comm.Bcast(given, comm.size - 1)
            yield sent, total, each


@sweep
def every_datatype_and_operation(MPI):
    comm, rank, size = world(MPI)
    values = np.array([[0, 1, 2, 0, -3], [3, 0, 2, 0, 1], [1, 1, -2, 0, 4]][rank % 3])
    for names, ops in OPS_OF_TYPES.items():
        for datatype in map(partial(getattr, MPI), names.split()):
            sent = (values * (1 + 1j * rank if names == COMPLEX else 1)).astype(datatype.typechar)
            yield datatype.Get_size(), datatype.size, datatype.Get_extent(), datatype.extent
            for op in ops.split():
                results = np.ones((2, 5), sent.dtype)
                comm.Allreduce([sent, datatype], [results[0], datatype], op=getattr(MPI, op))
                comm.Reduce([sent, datatype], [results[1], datatype], getattr(MPI, op), size - 1)
                yield datatype.typechar, op, results + np.zeros((), sent.dtype)  # without -0.0
    for code in [*"bBhHiIlLqQfdgFDG", "i1", "u2", "i4", "u8", "f4", "c8", "c16"]:
        yield code, each_collective(comm, 2, code)
        yield code, each_collective(comm, 2, code, lambda a, code=code: [a, code])
    for datatype in MPI.BYTE, MPI.CHAR, MPI.WCHAR:
        comm.Bcast([data := bytearray([rank + 65, 0, 0, 0]), datatype], size - 1)
        yield data, datatype.Get_name(), datatype.size


@program
def locations_of_extremes(MPI):
    comm, rank, size = world(MPI)
    for (name, code), op in itertools.product(PAIRS.items(), [MPI.MINLOC, MPI.MAXLOC]):
        datatype, dtype = getattr(MPI, f"{name}_INT"), np.dtype(f"{code},i", align=True)
        sent = np.array([(rank, rank), (-rank, rank), (1, size - rank), (rank % 2, rank)], dtype)
        results = np.zeros((2, 4), dtype)
        comm.Allreduce([sent, datatype], [results[0], datatype], op)
        comm.Reduce([sent, datatype], [results[1], datatype], op, size - 1)
        yield results, datatype.size, datatype.extent
    comm.Allreduce(MPI.IN_PLACE, [pair := np.array([rank % 2, rank], "i"), MPI.TWOINT], MPI.MAXLOC)
    yield pair


@program
def a_users_operation_on_buffers(MPI):
    comm, rank, size = world(MPI)

    def compose(earlier, later, datatype):
        """Maps of the form ax + b, which do not commute. Both numbers are in one element."""
        assert datatype == MPI.C_DOUBLE_COMPLEX
        x, y = np.frombuffer(earlier, "D"), np.frombuffer(later, "D")
        y[:] = x.real * y.real + 1j * (x.imag * y.real + y.imag)

    def add(x, y, _):
        np.frombuffer(y, "f")[:] += np.frombuffer(x, "f")

    for op, dtype in (MPI.Op.Create(compose), "D"), (MPI.Op.Create(add, commute=True), "f"):
        for count in 0, 3, 20_000:
            sent, results = ramp(count, rank, dtype), np.zeros((2, count), dtype)
            sent += 1j * (rank + 1) if dtype == "D" else 0
            comm.Allreduce(sent, results[0], op)
            comm.Reduce(sent, results[1], op, size // 2)
            yield sent, results
            comm.Allreduce(MPI.IN_PLACE, sent, op)
            yield sent
        yield op.is_commutative, op.Free()


# ---- Messages ----


@program
def every_send_with_every_receive(MPI):
    comm, rank, _ = world(MPI)
    (after, before), status = ring(comm), MPI.Status()
    yield status_fields(status), status.Get_error(), status.Is_cancelled()
    for tag, name in enumerate(["send", "ssend", "isend", "issend"]):
        posted = comm.irecv(source=before, tag=tag)
        sent = getattr(comm, name)(obj={"from": rank}, dest=after, tag=tag)
        yield posted.wait(status=status), status_fields(status), sent and sent.wait(), bool(posted)
        for length in SIZES:
            posted = comm.Irecv(buf=(room := blank(length // 8 + 2)), source=before, tag=tag)
            sent = getattr(comm, name.title())(buf=ramp(length // 8, rank), dest=after, tag=tag)
            yield posted.Wait(status), room, status_fields(status), sent and sent.Wait()
    for name in "isend", "issend":
        sent = getattr(comm, name)([rank], after, np.int64(32767))
        yield comm.recv(source=np.int32(before), status=status), status_fields(status), sent.wait()
        sent = getattr(comm, name.title())(ramp(3, rank, "f"), after, 4)
        yield comm.Recv(room := blank(4, "f"), tag=4, status=status), room, sent.Wait()
        yield [status.Get_count(each) for each in (MPI.BYTE, MPI.FLOAT, MPI.DOUBLE)]
        yield (
            status.Get_source(),
            status.Get_tag(),
            status.Get_count(),
            status_fields(MPI.Status(status)),
        )
        yield status.Get_elements(MPI.FLOAT), status_fields(pickle.loads(pickle.dumps(status)))
        comm.Barrier()
    yield comm.sendrecv(sendobj=rank, dest=after, sendtag=3, source=before, recvtag=3)
    comm.Sendrecv(ramp(1, rank), dest=after, sendtag=2, recvbuf=room, recvtag=2, status=status)
    yield status_fields(status)


@program
def a_large_send_waits_for_its_receive(MPI):
    comm, rank, size = world(MPI)
    if size == 1:
        yield "A send to oneself never waits here."
        return
    after, before = ring(comm)
    for length, start in itertools.product([7 * KIB, 8 * KIB, KIB * KIB], [comm.Isend, comm.isend]):
        sent = start(ramp(length // 8, rank), after)
        comm.Probe(before, status=(status := MPI.Status()))
        yield length, sent.Test() if length >= 8 * KIB else sent.Wait(), comm.Barrier()
        yield comm.Recv(bytearray(status.count), before), sent.Wait()
    nothing = {"source": MPI.PROC_NULL, "recvbuf": bytearray(1)}
    both_ways = partial(comm.Sendrecv, **nothing), partial(comm.sendrecv, source=MPI.PROC_NULL)
    for send in comm.Send, comm.send, *both_ways:
        if rank == 1:
            send(blank(KIB), 0)
            comm.send("has returned", 0, 1)
        elif rank == 0:
            comm.Probe(1, 0)
            time.sleep(0.02)
            yield comm.iprobe(1, 1), comm.Recv(bytearray(9 * KIB), 1, 0), comm.recv(None, 1, 1)


@program
def objects_and_buffers_mix(MPI):
    comm, rank, _ = world(MPI)
    (after, before), status = ring(comm), MPI.Status()
    yield comm.iprobe(), comm.Iprobe(source=before, tag=1, status=status)
    comm.Barrier()
    for value in None, "text", {"a": ramp(10_000, rank), "b": bytearray(70_000)}:
        sent = comm.isend(value, after, 1)
        yield (
            comm.Probe(status=status),
            status_fields(status)[:2],
            comm.probe(before, 1),
            comm.iprobe(),
        )
        comm.Recv([data := bytearray(status.Get_count(MPI.BYTE)), MPI.BYTE], before)
        yield pickle.loads(data), sent.wait()
        sent = comm.Isend(data, after, 2)
        yield poll(partial(comm.Iprobe, before, 2, status)), status.count == len(data)
        yield comm.recv(source=before), sent.Wait()
    sent = comm.Isend(b"", after)
    yield comm.recv(status=status), status_fields(status), sent.Wait()


@program
def receives_match_in_order(MPI):
    comm, _, _ = world(MPI)
    after, before = ring(comm)
    first, second = comm.irecv(), comm.irecv()
    comm.Barrier()
    sent = [comm.isend(text, after) for text in "xyz"]
    yield comm.recv(), comm.iprobe(), second.wait(), first.wait(), MPI.Request.waitall(sent)
    comm.Barrier()
    sent = [comm.isend(n, after, tag) for n, tag in enumerate([1, 2, 1, 3, 2])]
    yield [comm.recv(source=before, tag=tag) for tag in (3, 2, MPI.ANY_TAG, MPI.ANY_TAG, 2)]
    MPI.Request.Waitall(sent)
    posted = [comm.irecv(tag=tag) for tag in (2, MPI.ANY_TAG, 1)]
    comm.Barrier()
    sent = [comm.isend(n, after, tag) for n, tag in enumerate([1, 1, 2])]
    yield MPI.Request.waitall(posted + sent)


@program
def posted_receives_make_progress(MPI):
    comm, rank, size = world(MPI)
    other, last = comm.Dup(), size - 1
    for wait in [
        comm.barrier,
        partial(comm.allgather, rank),
        partial(other.Allreduce, MPI.IN_PLACE, blank(1)),
        partial(comm.Bcast, DLPackOnly(blank(1)), last),
        partial(other.sendrecv, 0, ring(comm)[0], source=ring(comm)[1]),
    ]:
        posted = comm.irecv(source=last) if rank == 0 else MPI.Request()
        if rank == last:
            comm.ssend("taken", 0)
        wait()
        yield posted.wait()
    for drop in lambda request: None, MPI.Request.Free:
        drop(comm.Irecv(room := blank(2), ring(comm)[1], 1))
        comm.Ssend(ramp(2, rank), ring(comm)[0], 1)
        comm.sendrecv(None, ring(comm)[0], 2, source=ring(comm)[1], recvtag=2)
        yield room
    posted = other.irecv()
    other.Barrier()
    sent = other.isend("late", ring(comm)[0])
    yield other.Free(), posted.wait(), sent.wait()


@program
def every_form_of_request(MPI):
    comm, rank, _ = world(MPI)
    (after, before), Request = ring(comm), MPI.Request

    def is_done(result):
        head = result[0] if isinstance(result, tuple) else result
        return head not in (False, [], MPI.UNDEFINED)

    for verb, form in itertools.product(["wait", "test", "Wait", "Test"], ["any", "some", "all"]):
        call, is_poll = getattr(Request, verb + form), verb.lower() == "test"
        rooms, status = [blank(2), blank(2)], MPI.Status() if form == "any" else []
        if verb.islower():
            posted = [comm.irecv(source=before, tag=tag) for tag in (0, 1)]
        else:
            posted = [comm.Irecv(rooms[tag], before, tag) for tag in (0, 1)]
        requests = [Request(), *posted]
        yield verb + form, is_poll and call(requests), [each.Get_status() for each in requests]
        for tag in 1, 0:
            comm.Barrier()
            if verb.islower():
                comm.ssend([rank, tag], after, tag)  # An array's pickle differs in length.
            else:
                comm.Ssend(ramp(2, rank + tag), after, tag)
            if form == "all" and tag:
                poll(posted[tag].Get_status)
                yield is_poll and call(requests), list(map(bool, requests))
                continue
            attempt = partial(call, requests, status)
            yield poll(attempt, is_done) if is_poll else attempt(), list(map(bool, requests))
            yield status_fields(status) if form == "any" else list(map(status_fields, status))
        yield rooms, call(requests), call([]), requests == [MPI.REQUEST_NULL] * 3
    status, posted, sent = MPI.Status(), comm.irecv(tag=1), comm.issend(rank, after, 2)
    yield posted.test(), posted.Test(), sent.test(), sent.Test(), posted == MPI.REQUEST_NULL
    comm.Barrier()
    comm.send("late", after, 1)
    yield (
        poll(partial(posted.test, status), is_done),
        status_fields(status),
        posted.test(),
        posted.wait(),
    )
    yield comm.recv(), poll(sent.Test), MPI.REQUEST_NULL.Wait(status), status_fields(status)


@program
def cancelling(MPI):
    comm, rank, _ = world(MPI)
    after, status = ring(comm)[0], MPI.Status()
    first, second = comm.irecv(), comm.Irecv(room := blank(1))
    yield first.cancel(), second.Cancel(), bool(first)
    yield first.wait(status), status.Is_cancelled(), second.Wait(status), status.cancelled, room
    comm.Barrier()
    posted = comm.irecv()
    comm.ssend(rank, after)
    poll(posted.get_status)
    yield posted.cancel(), posted.wait(status), status.Is_cancelled()


@program
def nobody(MPI):
    comm, null, room = MPI.COMM_WORLD, MPI.PROC_NULL, blank(2)
    yield comm.send(1, null), comm.ssend(1, null), comm.Send(room, null), comm.Ssend(room, null)
    yield comm.issend(1, null).wait(), comm.Isend(room, null).Wait(), comm.iprobe()
    for call in [
        partial(comm.recv, source=null),
        partial(comm.Recv, room, null),
        partial(comm.probe, null),
        partial(comm.Iprobe, null),
        partial(comm.sendrecv, 1, null, source=null),
        partial(comm.Sendrecv, blank(1), null, recvbuf=room, source=null),
    ]:
        yield call(status=(status := MPI.Status())), status_fields(status), room
    yield comm.irecv(source=null).wait(), comm.Irecv(room, null).Test(), room


@program
def a_message_that_does_not_fit(MPI):
    comm, rank, _ = world(MPI)
    after, before = ring(comm)
    sent = [comm.Isend(ramp(count, rank), after) for count in (4, 4, 2)]
    yield outcome(MPI, comm.Recv, blank(2), before)
    yield outcome(MPI, lambda: comm.Irecv([blank(4), 2], before).Wait())
    comm.Recv(room := blank(4), before, status=(status := MPI.Status()))
    yield room, status.Get_count(MPI.DOUBLE), MPI.Request.Waitall(sent)


# ---- Communicators, and the rest ----


def use(comm, name):
    """Use collectives and a message to show who is in `comm`, and then free it."""
    if not comm:
        return type(comm).__name__
    after, before = ring(comm)
    comm.Allreduce(ramp(2, comm.rank), total := blank(2))
    names = comm.allgather(name), comm.sendrecv(name, after, source=before)
    return type(comm).__name__, comm.Get_rank(), comm.Get_size(), names, total, comm.Free()


@program
def new_communicators(MPI):
    comm, rank, size = world(MPI)
    yield use(comm.Split(), rank), use(comm.Split(color=rank % 2, key=-rank), rank)
    yield use(comm.Split(np.int64(rank)), rank), use(comm.Split(7, rank == 0), rank)
    yield use(comm.Dup(), rank), use(comm.Clone(), rank), use(MPI.COMM_SELF.Dup(), rank)
    made = comm.Split(MPI.UNDEFINED if rank == 0 else 1)
    yield bool(made), made == MPI.COMM_NULL, made != MPI.COMM_NULL, use(made, rank)
    yield bool(made), made == MPI.COMM_NULL, made.free(), comm.free(), bool(comm)
    yield use(comm.Split_type(MPI.UNDEFINED), rank)
    # The even ranks share a host in every pool.
    yield use(comm.Split_type(MPI.UNDEFINED if rank % 2 else MPI.COMM_TYPE_SHARED, -rank), rank)
    backwards = comm.Split(0, -rank)
    yield each_collective(backwards, 3), list(through_each_collective(backwards, lambda n: n))
    yield use(backwards.Split(backwards.rank // 2), rank), backwards.allreduce([rank])
    sent = [each.isend(n, each.rank) for n, each in enumerate([comm, backwards, MPI.COMM_SELF])]
    status = MPI.Status()
    yield [(each.recv(status=status), status.source) for each in (MPI.COMM_SELF, backwards, comm)]
    yield MPI.Request.waitall(sent), backwards == comm, MPI.Comm(comm) == comm, backwards.Free()
    yield each_collective(MPI.COMM_SELF, 2), MPI.COMM_SELF.rank, MPI.COMM_SELF.size
    yield [isinstance(each, MPI.Intracomm) for each in (comm, MPI.COMM_SELF, MPI.COMM_NULL)]
    yield MPI.Intracomm(comm).size == size, bool(MPI.Comm()), isinstance(comm, MPI.Comm)


@program
def groups(MPI):
    comm, rank, size = world(MPI)
    everyone = comm.Get_group()
    for group in everyone.Incl(ranks=[size - 1, 0][:size]), everyone.Excl(ranks=[0]), comm.group:
        yield group.Get_size(), group.Get_rank(), group.size, group.rank
        yield use(comm.Create(group=group), rank), use(comm.Create_group(group), rank)
        if group.rank != MPI.UNDEFINED:
            yield [use(comm.Create_group(group=group, tag=tag), rank) for tag in (0, 0, 5)]
            yield group.Incl([group.size - 1]).rank, group.Excl([]).rank
    yield use(comm.Create(everyone.Incl(range(rank % 2, size, 2))), rank), everyone.Free()


@program
def a_forked_child_has_its_parents_ranks(MPI):
    backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            comms = MPI.COMM_WORLD, backwards, MPI.COMM_SELF
            os.write(writer, pickle.dumps([(each.Get_rank(), each.Get_size()) for each in comms]))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        yield pickle.load(pipe), os.waitpid(child, 0)[1], backwards.Free()


@program
def errors(MPI):
    """Each call is invalid on every rank. If one sends anyway, no later program receives that."""
    comm, size = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.size
    attempt, data, frozen = partial(outcome, MPI), blank(6), np.frombuffer(bytes(48))
    yield attempt(comm.send, 1, size), attempt(comm.Isend, data, -7), attempt(comm.send, 1, 0, -1)
    yield attempt(comm.recv, source=size), attempt(comm.Irecv, data, 0, -7)
    yield attempt(comm.iprobe, size), attempt(comm.send, 1, "0"), attempt(comm.send, 1, None)
    yield attempt(comm.Bcast, data, size), attempt(comm.bcast, 1, size)
    yield attempt(comm.Reduce, data, blank(6), root=-7), attempt(comm.Gather, data, None, size)
    yield attempt(comm.Allreduce, data, blank(6), MPI.OP_NULL)
    yield attempt(comm.Allreduce, data, blank(6), MPI.MINLOC)
    yield attempt(comm.Allreduce, blank(1, "D"), blank(1, "D"), MPI.MAX)
    yield attempt(comm.Allreduce, data, blank(6), max), attempt(comm.Allreduce, data, blank(5))
    yield attempt(comm.Allreduce, data, blank(6, "f")), attempt(comm.Allreduce, data, frozen)
    yield attempt(comm.Recv, frozen), attempt(comm.Irecv, b"ab")
    for wrong in [
        *(3, "text", [1.0, 2.0, 3.0], [], [data], [data, 1, 0, "d", 0], [data, "no such type"]),
        *([data, -1], [data, 1, -1, "d"], [data, (None, 7), "d"], [bytearray(9), MPI.DOUBLE]),
        *([data, MPI.DATATYPE_NULL], [data, 1.5], DLPackOnly(data[::2]), as_tensor(data[::2])),
    ]:
        yield attempt(comm.Bcast, wrong), attempt(comm.Send, wrong, 0)
    yield attempt(comm.alltoall, [0] * (size + 1)), attempt(comm.alltoall, 3)
    yield attempt(comm.allgather, (n for n in "a")), attempt(comm.send, (n for n in "a"), 0)
    yield attempt(comm.Allgatherv, data, [blank(24), [6] * (size + 1)])
    yield attempt(MPI.COMM_NULL.Get_rank), attempt(MPI.COMM_NULL.Barrier)
    yield attempt(comm.group.Incl, [size]), attempt(comm.group.Excl, [-1])
    yield attempt(comm.Create, [0]), attempt(MPI.Request().Cancel), attempt(MPI.SUM.Free)
    yield comm.allreduce(1), comm.iprobe(), comm.Free(), attempt(MPI.COMM_WORLD.Free)
    error = MPI.Exception(MPI.ERR_RANK)
    yield error.Get_error_code(), error.error_class, str(error) == error.Get_error_string()


@program
def a_refused_call_does_not_count(MPI):
    comm, rank, _ = world(MPI)
    if rank == 0:
        yield outcome(MPI, comm.Bcast, "text"), outcome(MPI, comm.allgather, (n for n in "a"))
    yield comm.Bcast(data := ramp(2, rank)), data, comm.allgather(rank)


@program
def the_rest(MPI):
    yield MPI.Is_initialized(), MPI.Is_finalized(), MPI.Query_thread() == MPI.THREAD_MULTIPLE
    yield MPI.Get_processor_name() == socket.gethostname(), MPI.Get_version() >= (3, 0)
    yield type(start := MPI.Wtime()).__name__, MPI.Wtime() >= start
    for name in "COMM_WORLD", "COMM_SELF", "COMM_NULL", "SUM", "DOUBLE", "IN_PLACE", "REQUEST_NULL":
        constant = getattr(MPI, name)
        yield name, MPI.COMM_WORLD.bcast(constant) is constant, bool(constant) or name == "IN_PLACE"


def random_steps(MPI, seed):
    """Make random calls. All ranks draw the same numbers, so each knows the others' calls."""
    draw, job_rank = random.Random(seed), MPI.COMM_WORLD.rank
    comms = [MPI.COMM_WORLD]
    for _ in range(25):
        comm, kind = draw.choice(comms), draw.random()
        # Communicators differ in size, so one step's draws must not affect the next step's.
        step = random.Random(draw.random())
        if kind < 0.12 and len(comms) < 4:
            colors, keys = step.choices([0, 0, 1], k=5), step.choices(range(3), k=5)
            comms.append(comm.Split(colors[job_rank], keys[job_rank]))
            yield comms[-1].allgather(job_rank)
        elif kind < 0.6:
            yield random_collective(MPI, comm, step)
        else:
            yield random_messages(MPI, comm, step)
    for comm in comms[1:]:
        comm.Free()


def random_count(draw):
    return draw.choice([0, 1, draw.randrange(100), draw.randrange(3000), draw.randrange(50_000)])


def random_collective(MPI, comm, draw):
    rank, size, root = comm.rank, comm.size, draw.randrange(comm.size)
    counts, dtype = [random_count(draw) for _ in range(size)], draw.choice("dfliB")
    forms = [np.asarray, lambda a: [a, dtype], lambda a: [a, None, None, dtype], as_tensor]
    form, op = draw.choices(forms, k=size)[rank], draw.choice([MPI.SUM, MPI.MIN, MPI.MAX])
    even, mine = ramp(counts[0], rank, dtype), ramp(counts[rank], rank, dtype)
    each, pieces = ramp(counts[0] * size, rank, dtype), ramp(sum(counts), 5, dtype)
    calls = [
        lambda: comm.Barrier(),
        lambda: comm.Bcast(form(even), root),
        lambda: comm.Allreduce(MPI.IN_PLACE, form(even), op),
        lambda: comm.Reduce(form(even.copy()), form(even), op, root),
        lambda: comm.Gather(form(even), form(each), root),
        lambda: comm.Allgather(form(even), form(each)),
        lambda: comm.Scatter(form(each), form(even), root),
        lambda: comm.Alltoall(form(each.copy()), form(each)),
        lambda: comm.Gatherv(form(mine), [pieces, counts], root),
        lambda: comm.Allgatherv(form(mine), [pieces, counts]),
        lambda: comm.Scatterv([pieces, counts], form(mine), root),
        lambda: comm.bcast(mine, root),
        lambda: comm.gather({rank: mine}, root),
        lambda: comm.allgather((mine, even)),
        lambda: comm.scatter([ramp(n, rank) for n in counts], root),
        lambda: comm.alltoall([ramp(n, rank) for n in counts]),
        lambda: comm.allreduce(even),
        lambda: comm.reduce([mine], root=root),
    ]
    return draw.choice(calls)(), even, mine, each, pieces


def random_messages(MPI, comm, draw):
    """Every send starts before any receive waits. Tags repeat, so the order of matching shows."""
    rank, seen, sent, posted = comm.rank, [], [], []
    messages = [
        (draw.randrange(comm.size), draw.randrange(comm.size), draw.randrange(3))
        for _ in range(draw.randrange(1, 9))
    ]
    for n, (source, dest, tag) in enumerate(messages):
        is_synchronous, count = draw.random() < 0.3, random_count(draw)
        if source == rank and tag:
            sent.append((comm.Issend if is_synchronous else comm.Isend)(ramp(count, n), dest, tag))
        elif source == rank:
            sent.append((comm.issend if is_synchronous else comm.isend)(ramp(count, n), dest, tag))
    if draw.random() < 0.5:
        seen.append(random_collective(MPI, comm, draw))
    draw.shuffle(messages)
    for source, dest, tag in messages:
        is_posted, status = draw.random() < 0.5, MPI.Status()
        if dest != rank:
            continue
        if is_posted and tag:
            seen.append(room := blank(50_000))
            posted.append(comm.Irecv(room, source, tag))
        elif is_posted:
            posted.append(comm.irecv(bytearray(1 << 19), source, tag))
        elif tag:
            comm.Probe(source, tag, status)
            comm.Recv(room := blank(status.Get_count(MPI.DOUBLE)), source, tag)
            seen.append((room, status_fields(status)))
        else:
            seen.append(comm.recv(source=source, tag=tag))
    return seen, [request.wait() for request in posted[::-1]], MPI.Request.Waitall(sent)


PROGRAMS.update({f"random_{seed}": partial(random_steps, seed=seed) for seed in range(8)})


@program
def alltoallv(MPI):
    comm, rank, size = world(MPI)
    for unit in 0, 1, 20_000:
        sent = [unit * ((rank + 2 * peer) % 3) for peer in range(size)]
        expected = [unit * ((peer + 2 * rank) % 3) for peer in range(size)]
        comm.Alltoallv([ramp(sum(sent), rank), sent], [room := blank(sum(expected)), expected])
        yield room
        backwards = [sum(expected[peer + 1 :]) + size - peer for peer in range(size)]
        room = blank(sum(expected) + size)
        comm.Alltoallv([ramp(sum(sent), rank), sent], [room, expected, backwards, MPI.DOUBLE])
        yield room
        both = [unit * ((rank + peer) % 3) for peer in range(size)]
        comm.Alltoallv(MPI.IN_PLACE, [room := ramp(sum(both), rank), both])
        yield room


def compose(first, second, datatype):
    """Compose two maps x -> ax + b, each given as (a, b). The result depends on their order."""
    earlier, later = np.frombuffer(first, "q"), np.frombuffer(second, "q")
    later[:] = later[0] * earlier[0], later[0] * earlier[1] + later[1]


@program
def scans(MPI):
    comm, rank, _ = world(MPI)
    for count, dtype, op in (0, "d", MPI.SUM), (3, "b", MPI.BXOR), (600_000, "d", MPI.SUM):
        for name, in_place in itertools.product(["Scan", "Exscan"], [False, True]):
            room = ramp(count, rank, dtype) if in_place else blank(count, dtype)
            getattr(comm, name)(MPI.IN_PLACE if in_place else ramp(count, rank, dtype), room, op)
            yield None if name == "Exscan" and not rank else room  # MPI leaves that undefined.
    op = MPI.Op.Create(compose)
    comm.Scan(ramp(2, rank, "q"), room := blank(2, "q"), op)
    yield room, op.Free()
    yield comm.scan([rank]), comm.exscan(str(rank)), comm.scan(rank % 3, MPI.MAX)
    yield [comm.allreduce(5 + rank, op) for op in (MPI.BAND, MPI.BOR, MPI.BXOR, MPI.LXOR)]


@program
def reduce_scatter(MPI):
    comm, rank, size = world(MPI)
    for unit, op in (0, MPI.SUM), (1, MPI.MAX), (100_000, MPI.SUM):
        counts = [unit * ((peer + 2) % 3) for peer in range(size)]  # MPICH needs the first long.
        values, own = ramp(sum(counts), rank), counts[rank]
        for given in counts, None:
            comm.Reduce_scatter(values, room := blank(own), given, op)
            yield room
        comm.Reduce_scatter(MPI.IN_PLACE, values, counts, op)
        yield values[:own]
        comm.Reduce_scatter_block(values := ramp(unit * size, rank), room := blank(unit), op)
        comm.Reduce_scatter_block(MPI.IN_PLACE, values, op)
        yield room, values[:unit]


@program
def buffered_and_ready_sends(MPI):
    comm, rank, _ = world(MPI)
    (after, before), count = ring(comm), 20_000
    MPI.Attach_buffer(memory := MPI.Alloc_mem(4 * (8 * count + 200 + MPI.BSEND_OVERHEAD)))
    comm.Bsend(ramp(count, rank), after, 1)  # All ranks send first, so none may wait.
    comm.bsend(ramp(count, rank), after, 2)
    yield comm.Ibsend(ramp(count, -rank), after, 3).Wait(), comm.ibsend(rank, after, 4).wait()
    for tag in 3, 1:
        comm.Recv(room := blank(count), before, tag)
        yield room
    yield comm.recv(tag=4), comm.recv(tag=2), len(MPI.Detach_buffer()), MPI.Free_mem(memory)
    rooms = blank(count), blank(2)
    posted = [comm.Irecv(each, before) for each in rooms]
    comm.Barrier()
    comm.Rsend(ramp(count, rank), after)
    yield MPI.Request.Waitall([comm.Irsend(ramp(2, rank), after), *posted]), rooms
    for length in 1, 700_000:
        status = MPI.Status()
        comm.Sendrecv_replace(data := ramp(length, rank), after, 7, before, status=status)
        yield data, status_fields(status)


@program
def groups_and_attributes(MPI):
    comm, rank, size = world(MPI)
    everyone = comm.Get_group()
    even, back = everyone.Range_incl([(0, size - 1, 2)]), everyone.Range_incl([(size - 1, 0, -1)])
    odd = everyone.Range_excl([(0, size - 1, 2)])
    for first, second in itertools.permutations([even, back, odd, MPI.GROUP_EMPTY], 2):
        for combine in MPI.Group.Union, MPI.Group.Intersection, MPI.Group.Difference:
            made = combine(first, second)
            yield made.Translate_ranks(), made.rank, made.Compare(everyone), first.Compare(second)
    yield back.Translate_ranks([0, MPI.PROC_NULL], even)
    others = comm, comm.Dup(), comm.Split(0, -rank), MPI.COMM_SELF
    yield [comm.Compare(each) for each in others], comm.Is_inter(), comm.is_intra
    yield comm.Get_attr(MPI.TAG_UB) >= 32767, outcome(MPI, comm.Get_attr, 12345)[0]
    for each in others[1:3]:
        each.Free()


@program
def a_shared_noise_table(MPI):
    """Yield only what does not depend on how the ranks are spread over hosts."""
    host = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    win = MPI.Win.Allocate_shared(8 * 1000 * (host.rank == 0), 8, comm=host)
    memory, unit = win.Shared_query(0)
    table = np.ndarray(1000, "d", memory)
    if host.rank == 0:
        table[:] = ramp(1000, 0)
    host.Barrier()
    yield table.copy(), unit, len(win.Shared_query(MPI.PROC_NULL)[0])
    win.Free()
    win = MPI.Win.Allocate_shared(host.rank + 1, comm=host)
    rank, size = host.rank, host.size
    host.Free()
    win.Fence()
    np.frombuffer(win.tomemory(), "B")[:] = rank
    win.Fence()
    yield all(bytes(win.Shared_query(r)[0]) == bytes([r]) * (r + 1) for r in range(size))
    yield bool(win), win.Free(), bool(win)


def describe(MPI, paths):
    """Describe each name, such as "Comm.Split": a number's value, or a function's parameters."""
    names = {id(getattr(MPI, name)): name for name in ("SUM", "BYTE", "COMM_SELF")}
    names[id(getattr(MPI, "INFO_NULL", None))] = "None"
    found = {}
    for path in paths:
        try:
            value = operator.attrgetter(path.replace("Comm.", "Intracomm."))(MPI)
        except AttributeError:
            found[path] = "missing"
            continue
        if isinstance(value, MPI.Datatype):
            name = path if path == "FLOAT16_T" else value.name  # MPICH has its own name for that.
            found[path] = (name, value.size, value.extent) if value else None
        elif type(value) is int and "." not in path:
            found[path] = value
        elif inspect.isroutine(value) and path != "Wtime":
            found[path] = [
                (each.name, each.kind.name, names.get(id(each.default), repr(each.default)))
                for each in inspect.signature(value).parameters.values()
                if each.name != "self"
            ]
    return found


if __name__ == "__main__":
    from mpi4py import MPI

    folder, *paths = sys.argv[1:]
    assert MPI.get_vendor()[0] == "MPICH"
    results = run_all(MPI) | {"names": describe(MPI, paths)}
    assert "torch" not in sys.modules
    Path(folder, str(MPI.COMM_WORLD.rank)).write_bytes(pickle.dumps(results))
