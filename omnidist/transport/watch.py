"""Why a wait must end: a peer that left, a stall, the deadline. The same for every transport."""

import textwrap
import time
from collections.abc import Mapping

from omnidist.errors import (
    CollectiveTimeout,
    OmnidistError,
    PeerLostError,
    call_site,
    name_ranks,
    short_path,
    warn,
)
from omnidist.system.host import Neighbour
from omnidist.system.settings import Settings
from omnidist.transport.board import Board, Departure

FINISHED = "has finished"  # of a rank that left with no fault

_SAME_CALLS = "Every rank must make the same calls in the same order"
_SHOWN_STACKS = 3
_SHOWN_FRAMES = 8
_ROLL_CALL_SECONDS = 1.0
_ANSWER_SECONDS = 0.25  # into a wait, a rank says that it waits: well within a roll call
_LONGEST_GAP_SECONDS = 0.5  # between looks for peers that have left
_LINGER_SECONDS = 3 * _LONGEST_GAP_SECONDS


class Watch:
    """Whoever runs the exchanges keeps `call`, `calls` and `exchanges` up to date."""

    def __init__(
        self,
        rank: int,
        size: int,
        settings: Settings,
        board: Board | None = None,
        neighbours: Mapping[int, Neighbour] | None = None,
    ):
        self.call = ""
        self.calls = 0
        self.exchanges = 0
        self.failure: OmnidistError | None = None  # what every later collective raises
        self._rank, self._size, self._settings = rank, size, settings
        self._board = board
        self._neighbours = neighbours or {}
        self._left = False
        # The state of the current wait:
        self._waiting_in = -1
        self._since = self._next_look = 0.0
        self._suspected = self._marked = self._warned = False
        self._past: set[int] = set()  # ranks that left after completing this exchange

    def poll(self) -> None:
        """Called by a transport about ten times a second while it waits. Raises to end the wait."""
        assert self._board
        if self._waiting_in != self.exchanges:
            self._begin_wait(self.exchanges)
        waited = time.monotonic() - self._since
        # A peer may finish this exchange and leave just before we see it end. So a loss counts
        # only if the transport has looked once more, and is still waiting.
        if self._suspected:
            self._raise_if_lost()
        if waited >= self._next_look:  # ever more rarely: looks are most of what waiting costs
            self._next_look = waited + min(waited, _LONGEST_GAP_SECONDS)
            self._suspected = bool(self._departures() or self._in_state("gone"))

        settings = self._settings
        answer_at = min(_ANSWER_SECONDS, settings.stall_warning / 4, settings.timeout / 4)
        if not self._marked and waited >= answer_at:
            self._board.mark_waiting(self._rank, self.exchanges)
            self._marked = True
        if waited >= settings.timeout:
            self._time_out(self._missing(), waited)
        if not self._warned and waited >= settings.stall_warning:
            self._warned = True
            self._warn(waited)

    def explain_lost_connection(self, detail: str) -> None:
        """The transport lost a peer, and does not know which. Always raises."""
        assert self._board
        self._begin_wait(self.exchanges)
        self._board.mark_waiting(self._rank, self.exchanges)
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while time.monotonic() < deadline:
            self._raise_if_lost()
            time.sleep(0.02)
        # Those that live have had time to answer.
        missing = self._missing()
        busy = self._in_state("running")  # on this host, and merely not in the collective yet
        missing = [rank for rank in missing if rank not in busy] or missing
        who = name_ranks(missing) if missing else "another rank"
        if len(missing) > 1:  # On another host, one that is late looks like one that is lost.
            who = f"one or more of {who}"
        self._lose(f"the connection to {who} was lost", f"gloo reported: {detail}")

    def interrupt(self, error: BaseException) -> None:
        """An exchange was abandoned halfway, so this rank can take part in no other."""
        reason = f"rank {self._rank} was interrupted by {type(error).__name__} in {self.call}"
        self.failure = self.failure or OmnidistError(f"{reason} at {short_path(call_site())}")
        self.leave(reason)

    def leave(self, reason: str, overdue: list[int] | None = None) -> None:
        """Tell the peers not to wait for this rank. Only the first reason counts."""
        if self._board and not self._left:
            self._left = True
            self._board.announce(Departure(self._rank, self.exchanges, reason, overdue or []))

    def linger(self) -> None:
        """For the rank that takes the store with it when it exits. If it leaves over another
        rank's fault, the rest need time to read that, or they would blame this one."""
        if self._size > 2 and isinstance(self.failure, PeerLostError | CollectiveTimeout):
            time.sleep(_LINGER_SECONDS)

    def _begin_wait(self, exchange: int) -> None:
        self._waiting_in = exchange
        self._since = time.monotonic() - 0.1  # The transport waited that long before it asked.
        self._next_look = 0.0
        self._suspected = self._marked = self._warned = False
        self._past = set()

    def _departures(self) -> list[Departure]:
        """Of the ranks that left without completing this exchange."""
        assert self._board
        departures = self._board.departures()
        self._past |= {each.rank for each in departures if each.exchanges > self.exchanges}
        return [each for each in departures if each.rank not in self._past]

    def _in_state(self, state: str) -> list[int]:
        return [
            rank
            for rank, process in self._neighbours.items()
            if rank not in self._past and process.state() == state
        ]

    def _raise_if_lost(self) -> None:
        gone = self._in_state("gone")  # first: a rank announces its departure before it goes
        departures = self._departures()
        if silent := set(gone) - {each.rank for each in departures} - self._past:
            self._lose(
                f"{name_ranks(silent)} {'has' if len(silent) == 1 else 'have'} exited or died",
                "Look for its error above, or for a kill by the system, such as for memory.",
            )
        if departures:
            first = departures[0]
            if first.overdue and self._rank not in first.overdue:
                self._time_out(first.overdue, self._settings.timeout)
            advice = "Look for that rank's own error, above or in its log."
            if first.reason.endswith(FINISHED):
                advice = f"{_SAME_CALLS}; decide when to stop with dist_any()."
            self._lose(first.reason, advice)

    def _lose(self, reason: str, advice: str) -> None:
        self.leave(reason)
        self.failure = PeerLostError(
            f"{reason}, while rank {self._rank} waits in {self._where()}.\n{advice}"
        )
        raise self.failure

    def _time_out(self, missing: list[int], waited: float) -> None:
        who = name_ranks(missing) if missing else "the others"
        self.leave(f"rank {self._rank} gave up waiting for {who} after {waited:.0f} s", missing)
        self.failure = CollectiveTimeout(
            f"{self._stall(missing, waited)}\n"
            f"{_SAME_CALLS}. If a rank needs this long, raise OMNIDIST_TIMEOUT."
        )
        raise self.failure

    def _warn(self, waited: float) -> None:
        missing = self._missing()
        if all(rank in missing for rank in range(self._rank)):  # The first that waits speaks.
            limit = f"It waits up to {self._settings.timeout:g} s (OMNIDIST_TIMEOUT)."
            warn(f"{self._stall(missing, waited)}\n{limit}")

    def _missing(self) -> list[int]:
        assert self._board
        others = [rank for rank in range(self._size) if rank != self._rank]
        stopped = self._in_state("stopped")
        absent = self._board.absent(others, self.exchanges)
        if absent is None:  # Whoever keeps the store from answering is stopped, or out of reach.
            remote = [rank for rank in others if rank not in self._neighbours]
            absent = stopped or self._in_state("gone") or remote or others
        return sorted({*absent, *stopped})

    def _stall(self, missing: list[int], waited: float) -> str:
        text = f"rank {self._rank} has waited {waited:.0f} s in {self._where()}"
        if not missing:
            return f"{text}. All ranks have arrived, but no data moves: check the network."
        lines = [f"{text} for {name_ranks(missing)}."]
        for rank in [rank for rank in missing if rank in self._neighbours][:_SHOWN_STACKS]:
            process = self._neighbours[rank]
            state = process.state()
            if state != "running":
                lines.append(f"  rank {rank} (pid {process.pid}) is {state}.")
            elif frames := process.stack().splitlines()[1 : _SHOWN_FRAMES + 1]:
                lines.append(f"  rank {rank} (pid {process.pid}) is here, innermost call first:")
                lines.append(textwrap.indent("\n".join(frames), "  "))
        return "\n".join(lines)

    def _where(self) -> str:
        return f"{self.call} at {short_path(call_site())} (collective number {self.calls})"
