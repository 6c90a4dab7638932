"""A group's letters: who can still write one, and waiting for that. Ranks here are the job's."""

import math
from collections.abc import Callable, Collection
from time import monotonic
from typing import NoReturn, TypeVar

from omnidist.control.failure_detector import Watch
from omnidist.control.status import Cause, PrivateBoard
from omnidist.control.waiter import MailWait, lose_peer
from omnidist.errors import OmnidistError, PeerLostError
from omnidist.runtime import store_linger
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.process import process
from omnidist.transport.p2p.mailbox import Index, box_number

T = TypeVar("T")
Absences = dict[int, Cause]

_POLL_SECONDS = 0.1  # until a wait counts as long
_LOOK_SECONDS = 0.33  # between looks for deaths: well within the parent's patience
_NOBODY: Absences = {}


class Mail:
    def __init__(self, group: Communicator, watch: Watch):
        self.group, self.local = group, process.local  # A forked child has another.
        self.members = {rank: member for member, rank in enumerate(group.ranks)}
        self.watch, self.post = watch, watch.post
        self.box = group.box or self.post.open(Index(box_number(group.id), self.post.unread))
        self._absences: dict[int | None, tuple[int, float, Absences]] = {}  # news, and until when

    def absent(self, rank: int | None) -> Absences:
        """That rank, or with None any other, if it has left and all its letters have come."""
        news, now = self.post.bell.news(), monotonic()
        known = self._absences.get(rank)
        if not known or known[0] != news or known[1] < now:
            ranks = {*(self.group.ranks if rank is None else [rank])} - {self.watch.rank}
            found = self.watch.absences(self.group, ranks)
            # What was once seen stays, since the board may fall silent.
            known = news, now + _LOOK_SECONDS, found | (known[2] if known else {})
            self._absences[rank] = known
        return known[2]

    def wait(
        self,
        call: str,
        attempt: Callable[[], T | None],
        whom: int | None,
        judge: Callable[[Absences], T | None] | None = None,
        timeout: float | None = None,
        excused: Callable[[], Collection[int]] = tuple,
    ) -> T | None:
        """Until the `attempt` gives something; or None, after `timeout` seconds.

        It waits for the rank `whom`, or with None for any that is not `excused`. After each attempt
        in vain, `judge` is told who of those is absent. It may raise, or give a result itself.
        Without one the attempt is a send, which sees to that, and cannot be undone.
        """
        group, post, long_wait = self.group, self.post, None
        if post.is_nested() or (post.courier and post.courier.is_nested()):
            if timeout == 0:
                return None
            raise OmnidistError(
                f"{call} cannot wait in a signal handler that has interrupted another message "
                "call. Have the handler set a flag, and make the call from the script."
            )
        polled = monotonic()
        deadline = math.inf if timeout is None else polled + timeout
        bell, absent = post.bell, _NOBODY
        try:
            while True:
                # Whoever is absent now was so before the attempt, which sees all that they sent.
                rung = bell.rung()
                if long_wait and not judge:
                    long_wait.raise_if_deadlocked()
                if group.failure or group.is_exiting:
                    group.raise_if_unusable()
                found = attempt()
                if long_wait and judge:
                    long_wait.raise_if_deadlocked()
                if found is not None or (judge and (found := judge(absent)) is not None):
                    return found
                judged, absent = absent, self.absent(whom)
                if len(absent) > len(judged):
                    continue
                if (now := monotonic()) >= deadline:
                    return None
                if now - polled >= _POLL_SECONDS:
                    polled, has_timeout = now, timeout is not None
                    long_wait = long_wait or MailWait(call, group, self.watch, has_timeout)
                    ranks = group.others if whom is None else [whom]
                    gone = {*absent, *excused()}
                    long_wait.poll([r for r in ranks if r not in gone] or [self.watch.rank])
                nap = _LOOK_SECONDS if long_wait else _POLL_SECONDS
                bell.sleep(rung, min(nap, deadline - now), not long_wait)
                if process.observers:
                    process.local.thread.waited += monotonic() - now
        finally:
            if long_wait:
                long_wait.end()

    def lose(self, call: str, cause: Cause) -> NoReturn:
        lose_peer(cause, call, self.group, self.watch, PeerLostError)

    def raise_for_failures(
        self, call: str, absent: Absences, excused: Collection[int] = ()
    ) -> None:
        for rank, cause in absent.items():
            if not cause.is_clean and rank not in excused:
                self.lose(call, cause)


def mail_of(group: Communicator) -> Mail:
    """Made at the group's first use of messages."""
    group.raise_if_failed()
    watch = group.watch or _private_watch(group.job_rank)
    watch.use_mail()
    if group.watch and process.world and process.world.peers:
        store_linger.show_signs_of_life(process.world.peers, group.settings)
    with watch.post.lock:
        mail = group.mail = group.mail or Mail(group, watch)
    return mail


def _private_watch(rank: int) -> Watch:
    """For the groups of this rank alone, which need no job."""
    if rank not in process.private_watches:
        watch = Watch(rank, rank + 1, PrivateBoard(rank), {}, process.count_threads)
        process.private_watches.setdefault(rank, watch)
    return process.private_watches[rank]
