"""Ways to pass a rollout between two ranks, each written as a careful user of it would.

Every link takes tensors and gives tensors, so its conversions are timed with it. The receiver
owns them and may write to them, unless the link's name says "kept".
"""

import collections
import importlib.util
import itertools
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import zmq
from torch import Tensor

import omnidist
from harness.alternatives import mpi
from harness.forked_job import CONTEXT
from omnidist.system import processes

Tensors = dict[str, Tensor]

HAS_FASTER_FIFO = importlib.util.find_spec("faster_fifo") is not None
LARGE = 1 << 16  # bytes: from this size on, a copy costs more than a call
# Large rollouts that an alternative's buffer holds: enough for sending and receiving to overlap,
# and few enough to stay in the cache.
SLOTS = 4


class Link(NamedTuple):
    put: Callable[[Any], object]
    get: Callable[[], Any]
    is_slow: bool = False  # If so, fewer items are sent in each timing.


class Codec(NamedTuple):
    dumps: Callable[[Tensors], bytes]
    loads: Callable[[Any], Tensors]  # copies out of the buffer that it is given


def size_of(rollout: Tensors) -> int:
    return sum(tensor.nbytes for tensor in rollout.values())


def to_arrays(rollout: Tensors) -> dict[str, Any]:
    """Convert to arrays, which pickle many times faster than tensors do through `torch.save`."""
    return {name: tensor.numpy() for name, tensor in rollout.items()}


def to_tensors(arrays: dict[str, Any]) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def flatten(rollout: Tensors) -> bytes:
    arrays: Any = [tensor.numpy() for tensor in rollout.values()]
    return b"".join(arrays)


def viewer(example: Tensors) -> Callable[[Any], Tensors]:
    """Return a function that undoes `flatten` without a copy, given the layout of `example`."""
    arrays = to_arrays(example)
    starts = itertools.accumulate((array.nbytes for array in arrays.values()), initial=0)
    layout = [(n, a.shape, a.dtype, at) for (n, a), at in zip(arrays.items(), starts, strict=False)]
    wrap, view = torch.from_numpy, np.ndarray
    return lambda data: {n: wrap(view(shape, dtype, data, at)) for n, shape, dtype, at in layout}


def codecs(example: Tensors) -> dict[str, Codec]:
    view = viewer(example)
    return {
        "pickled arrays": Codec(
            lambda rollout: pickle.dumps(to_arrays(rollout), 5),
            lambda data: to_tensors(pickle.loads(data)),
        ),
        "one buffer": Codec(flatten, lambda data: view(bytearray(data))),
    }


def ours(with_queue: bool = True) -> dict[str, Link]:
    """Return omnidist's own links. Both ranks must call this."""
    rank, send, recv = omnidist.get_rank(), omnidist.send, omnidist.recv
    other = 1 - rank

    def get() -> Any:
        return recv(other).value  # type: ignore[union-attr]

    links = {"omnidist send, recv": Link(lambda value: send(value, other), get)}
    if with_queue:
        queues: list[Any] = [omnidist.Queue(dst) for dst in (0, 1)]
        links["omnidist Queue"] = Link(queues[other].put, queues[rank].get)
    return links


def inherited(examples: list[Tensors]) -> Callable[[Tensors], dict[str, Link]]:
    """Create the links that the ranks inherit, before `os.fork`.

    Each rank then calls the returned function with one of the examples, to get its ends of the
    links.
    """
    ways = {size_of(example): (_one_way(example), _one_way(example)) for example in examples}

    def ends(example: Tensors) -> dict[str, Link]:
        both, rank = ways[size_of(example)], omnidist.get_rank()
        inward, outward = both[rank], both[1 - rank]
        return {name: link._replace(put=outward[name].put) for name, link in inward.items()}

    return ends


def _one_way(example: Tensors) -> dict[str, Link]:
    links = {}
    for name, codec in codecs(example).items():
        if HAS_FASTER_FIFO:
            links[f"faster-fifo, {name}"] = _faster_fifo(codec, size_of(example))
        links[f"multiprocessing Pipe, {name}"] = _pipe(codec)
    links["multiprocessing Queue, pickled arrays"] = _queue()
    links["torch.multiprocessing, tensors"] = _torch_queue()
    links["torch.multiprocessing, reused buffers"] = _torch_slots(example)
    return links


def _faster_fifo(codec: Codec, size: int) -> Link:
    import faster_fifo

    room = max(10**6, SLOTS * (size + 1000))
    fifo = faster_fifo.Queue(room, loads=codec.loads, dumps=codec.dumps)
    if size >= LARGE:
        return Link(fifo.put, fifo.get)
    fetched: collections.deque[Tensors] = collections.deque()

    def get() -> Tensors:
        if not fetched:
            fetched.extend(fifo.get_many())
        return fetched.popleft()

    return Link(fifo.put, get)


def _pipe(codec: Codec) -> Link:
    reader, writer = CONTEXT.Pipe()  # a pair of sockets, which buffer more than a one-way pipe
    dumps, loads = codec
    return Link(lambda value: writer.send_bytes(dumps(value)), lambda: loads(reader.recv_bytes()))


def _queue() -> Link:
    queue = CONTEXT.Queue()
    return Link(lambda value: queue.put(to_arrays(value)), lambda: to_tensors(queue.get()))


def _torch_queue() -> Link:
    """Return a link that sends tensors, which torch's reducers move to new shared memory."""
    queue = CONTEXT.SimpleQueue()

    def put(rollout: Tensors) -> None:
        # A tensor that is already shared would not be copied, so make tensors with new storages.
        queue.put(to_tensors(to_arrays(rollout)))

    return Link(put, queue.get, is_slow=True)


def _torch_slots(example: Tensors) -> Link:
    """Return the link that torch advises: slots are shared once, and a pipe names the full one."""
    size, view = size_of(example), viewer(example)
    count = SLOTS if size >= LARGE else 64
    shared = [torch.empty(size, dtype=torch.uint8).share_memory_().numpy() for _ in range(count)]
    fields = [list(view(slot).values()) for slot in shared]
    free, turns = CONTEXT.Semaphore(count), itertools.cycle(range(count))
    reader, writer = CONTEXT.Pipe(duplex=False)

    def put(rollout: Tensors) -> None:
        free.acquire()
        torch._foreach_copy_(fields[turn := next(turns)], list(rollout.values()))
        writer.send_bytes(bytes([turn]))

    def get() -> Tensors:
        data = shared[reader.recv_bytes()[0]].copy()
        free.release()
        return view(data)

    return Link(put, get)


def over_mpi(example: Tensors) -> dict[str, Link]:
    from mpi4py.util import pkl5  # It sends arrays out of band, without copying into the pickle.

    world, byte, other = mpi().COMM_WORLD, mpi().BYTE, 1 - omnidist.get_rank()
    size, view = size_of(example), viewer(example)
    layout = [(name, array.shape, array.dtype) for name, array in to_arrays(example).items()]

    def pickled(comm: Any) -> Link:
        return Link(
            lambda value: comm.send(to_arrays(value), other),
            lambda: to_tensors(comm.recv(None, other)),
        )

    def get_flat() -> Tensors:
        world.Recv([data := np.empty(size, np.uint8), byte], other)
        return view(data)

    def put_each(rollout: Tensors) -> None:
        for tensor in rollout.values():
            world.Send(tensor.numpy(), other)

    def get_each() -> Tensors:
        arrays = {name: np.empty(shape, dtype) for name, shape, dtype in layout}
        for array in arrays.values():
            world.Recv(array, other)
        return to_tensors(arrays)

    return {
        "mpi4py, pickled arrays": pickled(world),
        "mpi4py, pickled arrays, pkl5": pickled(pkl5.Intracomm(world)),
        "mpi4py, one buffer": Link(lambda each: world.Send([flatten(each), byte], other), get_flat),
        "mpi4py, five buffers": Link(put_each, get_each),
    }


def flat_over_mpi(example: Tensor) -> dict[str, Link]:
    world, other = mpi().COMM_WORLD, 1 - omnidist.get_rank()
    send, recv, length = world.Send, world.Recv, len(example)
    kept = torch.empty_like(example)
    kept_array = kept.numpy()

    def put(tensor: Tensor) -> None:
        send(kept_array if tensor is kept else tensor.numpy(), other)

    def get_new() -> Tensor:
        recv(array := np.empty(length, np.float32), other)
        return torch.from_numpy(array)

    def get_kept() -> Tensor:
        recv(kept_array, other)
        return kept

    return {
        "mpi4py, buffers, into a new tensor": Link(put, get_new),
        "mpi4py, buffers, into a kept tensor": Link(put, get_kept),
    }


def over_zmq(example: Tensors) -> dict[str, Link]:
    """Return links that share one TCP connection. Both ranks must call this."""
    socket: Any = zmq.Context.instance().socket(zmq.PAIR)
    address = f"tcp://{processes.LOOPBACK}"
    port = socket.bind_to_random_port(address) if omnidist.is_master() else None
    port = omnidist.broadcast_object(port)
    if not omnidist.is_master():
        socket.connect(f"{address}:{port}")
    copy = size_of(example) < LARGE
    send, recv = partial(socket.send, copy=copy), partial(socket.recv, copy=copy)
    (dumps, loads), view = codecs(example)["pickled arrays"], viewer(example)

    def put_frames(rollout: Tensors) -> None:
        buffers: list[Any] = []
        head = pickle.dumps(to_arrays(rollout), 5, buffer_callback=buffers.append)
        socket.send_multipart([head, *buffers], copy=copy)

    def get_frames() -> Tensors:
        head, *frames = socket.recv_multipart(copy=False)
        return to_tensors(pickle.loads(head.buffer, buffers=[each.buffer for each in frames]))

    def get_flat() -> Tensors:
        data: Any = recv()
        return view(bytearray(data) if copy else data.buffer)

    return {
        "pyzmq, pickled arrays": Link(lambda value: send(dumps(value)), lambda: loads(recv())),
        # Unlike the others, this link reads large tensors after `put` returns, so they must not
        # change.
        "pyzmq, a frame for each array": Link(put_frames, get_frames),
        "pyzmq, one buffer": Link(lambda value: send(flatten(value)), get_flat),
    }
