"""A clean stop, at the same point on every rank, when a scheduler or a user asks for one."""

import signal

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.runtime.process import process
from omnidist.system.signals import insists


@eager
def should_stop() -> bool:
    """Whether SIGTERM or SIGUSR1 has reached any rank, or the parent. Every rank must call it.

    It becomes True on all ranks at the same call, and stays so. From its first call on, those
    signals no longer end this process, and the parent passes them on and waits; a second SIGTERM
    to the parent, or to a lone process, ends the job. The script's own handlers for them still
    run, but cannot exit.
    """
    with Call("should_stop") as call:
        signals, peers = process.signals, process.world and process.world.peers
        if not signals.are_deferred():
            signals.defer(_answer)
            process.parent.tell("defers")  # first: the parent writes its request before it looks
            if asked := process.parent.request_to_stop():
                signals.note(asked)
        number = signals.request_to_stop()
        if peers and number:
            peers.watch.ask_to_stop(number)
        elif peers and call.size < peers.watch.size:
            number = peers.watch.request_to_stop()
        if number := max(part[0] for part in call.all_gather(bytes([number]))):
            signals.note(number)
        return bool(number)


def _answer(number: int, script_handles_it: bool) -> None:
    """In the signal's handler."""
    if not script_handles_it:
        process.parent.tell("only notes", number)
    if peers := process.world and process.world.peers:
        peers.watch.ask_to_stop(number)
    # A rank leaves this to its launcher, since it may get one signal from the scheduler too.
    is_alone = process.identify()[1].size == 1 and not process.parent.folder
    if is_alone and insists(number, process.signals.heard()):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
