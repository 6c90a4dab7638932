"""A clean stop, at the same point on every rank, when a scheduler or a user asks for one."""

import signal

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.runtime.process import process
from omnidist.system.signals import is_second_sigterm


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
            signals.defer(_on_stop_signal)
            process.supervisor_link.report(
                "uses should_stop"
            )  # first: the parent writes its request before it looks
            if parents_signal := process.supervisor_link.stop_signal():
                signals.record(parents_signal)
        number = signals.stop_signal()
        if peers and number:
            peers.detector.announce_stop_signal(number)
        elif peers and call.size < peers.detector.size:
            number = peers.detector.stop_signal()
        if number := max(part[0] for part in call.all_gather(bytes([number]))):
            signals.record(number)
        return bool(number)


def _on_stop_signal(number: int, script_handles_it: bool) -> None:
    """In the signal's handler."""
    if not script_handles_it:
        process.supervisor_link.report("unhandled signal", number)
    if peers := process.world and process.world.peers:
        peers.detector.announce_stop_signal(number)
    # A rank leaves this to its launcher, since it may get one signal from the scheduler too.
    is_alone = process.identify()[1].size == 1 and not process.supervisor_link.folder
    if is_alone and is_second_sigterm(number, process.signals.received()):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
