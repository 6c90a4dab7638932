"""This process's letters: the way to each rank, the boxes, and the bell. Ranks are the job's."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

from omnidist.transport.p2p.envelope import Letter, flatten, unflatten
from omnidist.transport.p2p.mailbox import Box, Index, Matcher, Tray, box_number
from omnidist.transport.p2p.shm import Lanes
from omnidist.transport.spans import Spans

if TYPE_CHECKING:  # Most jobs never need ZeroMQ, whose import takes a while.
    from omnidist.transport.p2p.zmq import Courier

B = TypeVar("B", bound=Box)


class Route(Protocol):
    @property
    def send(self) -> Callable[[int, int, int, bool, bytes, Spans], bool]:
        """Copies a letter: its receiver, box and tag, whether it counts against the backlog, and
        its parts. False if that is too long just now. It never waits."""

    @property
    def credit(self) -> Callable[[int, int], None]:
        """A sender, with the cost of a letter that has been read."""


class _Bell:
    """Where there are no lanes, which have their own."""

    def __init__(self) -> None:
        self._count = self._news = 0
        self._sleepers: list[threading.Lock] = []  # A `Condition` does not survive interrupts.

    def rung(self) -> int:
        return self._count

    def ring(self, rank: int) -> None:
        self._count += 1
        for sleeper in self._sleepers[:]:
            try:  # noqa: SIM105 (quicker)
                sleeper.release()
            except RuntimeError:
                pass

    def sleep(self, rung: int, seconds: float, spin_first: bool) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        try:
            self._sleepers.append(sleeper)
            if self._count == rung:
                sleeper.acquire(timeout=seconds)
        finally:
            self._sleepers.remove(sleeper)

    def announce(self) -> None:
        self._news += 1
        self.ring(0)

    def news(self) -> int:
        return self._news


class Post:
    """It starts with the route to this rank itself, and is that route."""

    def __init__(self, rank: int):
        self.rank = rank
        self.routes: dict[int, Route] = {rank: self}
        self.lanes: Lanes | None = None
        self.courier: Courier | None = None
        self.bell: Lanes | _Bell = _Bell()
        self.lock = threading.RLock()  # for the boxes and the arrivals
        # Whether this is a signal handler that has come in between. It must leave them alone.
        self.is_nested: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self.arrivals: deque[Letter] = deque()  # collected, and not yet in their boxes
        self.collect: Callable[[], bool] = bool
        self.unread: Counter[int] = Counter()  # messages by sender, also in boxes that are gone
        self._boxes: weakref.WeakValueDictionary[int, Box] = weakref.WeakValueDictionary()
        # COMM_WORLD's. Its letters may come before this rank has imported the stand-in for MPI.
        self.mpi_box = self.open(Matcher(box_number("MPI")))
        self.has_posted = False  # any receive, so that every wait must sort the letters

    def use_lanes(self, lanes: Lanes) -> None:
        self.lanes = self.bell = lanes
        self.collect = lanes.collect
        self.routes |= {rank: lanes for rank in lanes.ranks if rank != self.rank}

    def use_courier(self, courier: "Courier", addresses: list[str]) -> None:
        """For all ranks that have no route yet."""
        self.courier = courier
        self.routes = dict.fromkeys(range(len(addresses)), courier) | self.routes
        courier.start(addresses, self.deliver, self.ring, self.bell.announce)

    def open(self, box: B) -> B:
        """Before any rank can know of it: a letter that finds no box is dropped."""
        self._boxes[box.number] = box
        return box

    def close_box(self, box: Box) -> None:
        is_nested = self.is_nested()
        self.sort()
        with self.lock:
            if self._boxes.get(box.number) is box:
                del self._boxes[box.number]
            for letter in [] if is_nested else box.empty():
                self._drop(letter)
        self.ring()

    def send(
        self, dst: int, box: int, tag: int, is_counted: bool, outline: bytes, spans: Spans
    ) -> bool:
        flat = flatten(outline, spans)
        self.deliver((box, dst, tag, int(is_counted), unflatten(flat)))
        self.ring()
        return True

    def credit(self, src: int, cost: int) -> None:
        """This rank never waits for itself."""

    def ring(self) -> None:
        self.bell.ring(self.rank)

    def announce(self) -> None:
        """Wake the ranks that may wait for this one, and make them look at the board."""
        self.bell.announce()
        if self.courier:
            self.courier.announce()

    def deliver(self, letter: Letter) -> None:
        """One that has not come through the lanes. What is in those was there before it."""
        if self.lanes:
            self.sort()
        self.arrivals.append(letter)
        self.sort()

    def sort(self) -> None:
        """Put every letter that has come into its box."""
        if not self.is_nested():
            with self.lock:
                while self.arrivals or self.collect():
                    self._file_arrivals()

    def take(self, box: Index, src: int | None, tag: int | None, hand: list[Letter]) -> bool | None:
        """Move the oldest letter that matches into `hand`, from which `put_back` can undo that."""
        arrivals = self.arrivals
        if self.is_nested():
            return None
        with self.lock:
            while True:
                if arrivals:
                    number, sender, its_tag, cost, _ = letter = arrivals[0]
                    # The usual letter is the one that is wanted, and need not be filed.
                    is_wanted = src in (sender, None) and tag in (its_tag, None)
                    if is_wanted and number == box.number and not (box.all or box.posted):
                        hand += (letter,)
                        del arrivals[0]
                        break
                    self._file_arrivals()
                if box.all and (found := box.find(src, tag)):
                    _, sender, _, cost, _ = found
                    hand += (found,)
                    box.remove(found)
                    break
                if not self.collect():
                    return None
            self.routes[sender].credit(sender, cost)
        return True

    def take_in_turn(self, tray: Tray, others: int, hand: list[Letter]) -> bool | None:
        """Likewise the next item, of so many other senders."""
        if self.is_nested():
            return None
        lines = tray.lines
        with self.lock:
            # No more than it takes to know whose turn it is: the sender waits for its receipt.
            while self.arrivals or (len(lines) - (self.rank in lines) < others and self.collect()):
                self._file_arrivals()
            while lines:
                sender, line = next(iter(lines.items()))
                if line:
                    hand += (line[0],)
                    del line[0]
                    if line:
                        lines.move_to_end(sender)
                    else:
                        del lines[sender]
                    return True
                del lines[sender]
        return None

    def put_back(self, box: Box, letter: Letter) -> None:
        """Its sender may be credited twice, which only lets that send a little more."""
        with self.lock:
            box.put_back(letter)

    def close(self) -> None:
        """Afterwards `unread` is final."""
        if self.courier:
            self.courier.close()
        self.sort()
        self.ring()
        with self.lock:
            if self.lanes:
                self.lanes.close()
            self.routes, self.lanes, self.courier = {}, None, None
            self.collect, self.bell = bool, _Bell()

    def _file_arrivals(self) -> None:
        while self.arrivals:
            letter = self.arrivals[0]
            if box := self._boxes.get(letter[0]):
                box.file(letter)
            else:
                self._drop(letter)
            del self.arrivals[0]

    def _drop(self, letter: Letter) -> None:
        _, src, _, cost, _ = letter
        if cost:
            self.unread[src] += 1
            if route := self.routes.get(src):
                route.credit(src, cost)
