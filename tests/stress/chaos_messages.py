"""What the ranks run in chaos.py's --messages trials, until one of them is killed.

Rank 0 receives from all the others, or publishes to them. Every element of a value encodes the
value's sender and number, so a mixture of two values would show.
"""

import itertools
import signal
import time

import numpy as np
import torch

import omnidist
from stress.soak_common import WrongValue

WAYS = ("send", "put", "publish")
# Some fit in the buffer pool, and some do not.
LENGTHS = (6_000_000, 700_000, 3_000_000, 3_000, 5_000_000)
AHEAD = 2  # With at most this many unread, a sender inside its call is writing, not waiting.


class Progress:
    """Counts of the values that each rank has begun and written, in a file that outlives the job.

    `read` is indexed by the sender, except when rank 0 publishes: then it is indexed by the reader.
    """

    def __init__(self, folder, size, mode="r+"):
        counts = np.memmap(f"{folder}/progress", np.int64, mode, shape=(5, size)).view(np.ndarray)
        self.begun, self.written, self.read, self.has_ended, self.is_killed = counts

    def is_writing(self, rank):
        return self.begun[rank] > self.written[rank]


def require_all(tensor, value, length):
    if len(tensor) != length or not all(each == value for each in torch.aminmax(tensor)):
        raise WrongValue(f"{tensor}, of {len(tensor)}, is not {length} times {value}")


def length_of(number):
    return LENGTHS[number % len(LENGTHS)]


def write(put, progress):
    rank, source = omnidist.get_rank(), torch.empty(max(LENGTHS), dtype=torch.int32)
    for number in itertools.count(1):
        tensor = source[: length_of(number)].fill_(10 * number + rank)
        # If the receiver has gone, the call must say so. Once it is killed, that call is timed.
        late = time.monotonic() + 0.3
        while number - progress.read[rank] > AHEAD and time.monotonic() < late:
            if progress.is_killed[0]:
                break
            time.sleep(0.001)
        progress.begun[rank] = number
        if put({"src": rank, "data": tensor}) is False:
            return
        progress.written[rank] = number


def read(get, progress):
    while True:
        value = get()
        src, number = value["src"], int(progress.read[value["src"]]) + 1
        require_all(value["data"], 10 * number + src, length_of(number))
        progress.read[src] = number


def publish(progress, got_sigterm):
    rank, target = omnidist.get_rank(), [torch.zeros(length) for length in LENGTHS[1:4]]
    params = omnidist.PublishedParams(target)

    def check():
        for tensor, length in zip(target, LENGTHS[1:4], strict=True):
            require_all(tensor, params.version, length)
        if params.version and params.extra != params.version:
            raise WrongValue(f"version {params.version} came with {params.extra}")
        progress.read[rank] = params.version

    while rank == 0 and not got_sigterm:  # `publish` does not notice a reader's death.
        number = params.version + 1
        for tensor in target:
            tensor.fill_(number)
        progress.begun[0] = number
        progress.written[0] = params.publish(number)
        time.sleep(0.002)
    while rank:
        held = params.version
        try:
            if params.refresh(at_least=held + 1) == held:  # The publisher has finished.
                return
        finally:  # A refresh that fails must also leave a whole version.
            check()


def take_part(folder, way, victim):
    """Run one rank's part. The ranks that survive read what is left, and then exit."""
    progress, rank, got_sigterm = Progress(folder, omnidist.world_size()), omnidist.get_rank(), []
    # With a SIGTERM handler, the rank gets the grace period.
    signal.signal(signal.SIGTERM, lambda *_: got_sigterm.append(True))

    queue = omnidist.Queue() if way == "put" else None
    try:
        if way == "publish":
            publish(progress, got_sigterm)
        elif rank:
            write(queue.put if queue else lambda item: omnidist.send(item, 0), progress)
        elif queue:
            read(queue.get, progress)
        else:
            try:
                read(lambda: omnidist.recv().value, progress)
            except omnidist.PeerLostError:
                read(lambda: omnidist.recv(victim).value, progress)
    except omnidist.PeerLostError:
        pass
    progress.has_ended[rank] = True
