"""Implements `should_stop`, which lets all ranks stop at the same point after a signal."""

import signal

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.runtime.process import process
from omnidist.system.signals import is_second_sigterm


@eager
def should_stop() -> bool:
    """Return whether SIGTERM or SIGUSR1 has reached any rank, or the process that started them.

    Every rank must call it. It becomes True on all ranks at the same call, and stays True.

    After the first call, these two signals no longer end this process, and the parent process of
    `fork` or `launch` forwards them to the ranks and waits. A second SIGTERM ends the job if it
    goes to that parent, or to a process that has neither a parent nor other ranks. Your own
    handlers for these signals still run, but a `SystemExit` that they raise is ignored.
    """
    return bool(agree_on_stop("should_stop")[0])


def agree_on_stop(name: str, flag: bool = False) -> tuple[int, bool]:
    """Return the signal that has asked the job to stop, or 0, and whether any rank passed `flag`.

    This is one collective, which errors and profiles show as `name`.
    """
    with Call(name) as call:
        signals, peers = process.signals, process.world and process.world.peers
        if not signals.are_deferred():
            signals.defer(_on_stop_signal)
            if parents_signal := process.link_to_parent().ask("stop signal", uses_should_stop=True):
                signals.record(parents_signal)
        number = signals.stop_signal()
        if peers and number:
            peers.detector.announce_stop_signal(number)
        elif peers and call.size < peers.detector.size:
            number = peers.detector.stop_signal()
        numbers, flags = zip(*call.all_gather(bytes([number, flag])), strict=True)
        if number := max(numbers):
            signals.record(number)
        return number, any(flags)


def _on_stop_signal(number: int, script_handles_it: bool) -> None:
    """Report a stop signal to the parent and the peers. This runs inside the signal handler."""
    if not script_handles_it:
        process.supervisor_link.report(unhandled_signals={number: True})
    if peers := process.world and process.world.peers:
        peers.detector.announce_stop_signal(number)
    # A rank ignores a second SIGTERM, as both its launcher and the scheduler may send one.
    is_alone = process.identify()[1].size == 1 and not process.supervisor_link.is_connected
    if is_alone and is_second_sigterm(number, process.signals.received()):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
