"""Defines the base class of `Queue` and `PublishedParams`: a root rank, a mailbox, and closing."""

from typing import NoReturn, TypeVar

from omnidist.calls.call import Call
from omnidist.runtime.group import get_group
from omnidist.runtime.p2p_context import p2p_context_of
from omnidist.runtime.process import process
from omnidist.transport.p2p.router import Mailbox

Self = TypeVar("Self", bound="Endpoint")

CLOSED = -1  # the tag of a rank's "I have closed" message: from the root to all, or to the root


class Endpoint:
    """One rank's end of a queue or of published parameters. `_root` is the world rank of the
    queue's `dst`, or of the parameters' `src`."""

    def _open(self, call: Call, root: int) -> None:
        """Open the mailbox. Do so before `call`'s last exchange, after which peers may send."""
        group = call.group
        self._kept_group = get_group()  # A group that nothing refers to gets closed.
        self._p2p = p2p_context_of(group)
        self._root, self._is_root = group.ranks[root], root == group.rank
        self._mailbox = Mailbox(self._p2p.router, group.id, group.exchanges)
        self._is_closed = False

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        name = type(self).__name__
        raise TypeError(f"a {name} cannot be pickled or copied: every rank makes its own.")

    def _has_closed(self, rank: int | None) -> bool:
        """Return whether a CLOSED message has been taken in from that rank, or from any."""
        return self._p2p.router.find(self._mailbox.id, rank, CLOSED) is not None

    def _closed_ranks(self) -> set[int]:
        return set(
            filter(self._has_closed, self._p2p.group.ranks if self._has_closed(None) else ())
        )

    def _close(self) -> None:
        p2p = self._p2p
        if self._is_closed or p2p.thread_local is not process.thread_local:
            return  # Already closed, or this is a child made by os.fork and not the rank.
        # The root's close is never put off: it frees the others to join in its clean-up.
        if self._is_root or not process.failures.may_be_failing():
            self._announce_close()
        else:  # The root must not take a failing rank for a finished one, so let it wait and see.
            process.failures.add_pending(if_recovered=self._announce_close)
        self._is_closed = True
        p2p.router.close_mailbox(self._mailbox)

    def _announce_close(self) -> None:
        group = self._p2p.group
        if not group.failure:  # The others learn of a failure from the store.
            for rank in group.other_world_ranks if self._is_root else [self._root]:
                self._p2p.router.send(rank, self._mailbox.id, CLOSED, [], None)
