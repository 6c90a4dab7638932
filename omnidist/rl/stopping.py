"""A clean stop, at the same point on every rank, when a scheduler or a user asks for one."""

from omnidist.exchange.call import Call
from omnidist.exchange.tracing import eager
from omnidist.world.process import process


@eager
def should_stop() -> bool:
    """Whether SIGTERM or SIGUSR1 has reached any rank, or the parent. Every rank must call it.

    It becomes True on all ranks at the same call, and stays so. From its first call on, those
    signals no longer end this process, and the parent passes them on and waits; a second SIGTERM
    to the parent, or to a lone process, ends the job.
    """
    with Call("should_stop") as call:
        placement, signals = process.identify()[1], process.signals
        is_new = signals.defer(alone=placement.size == 1 and not placement.folder)
        if is_new and process.tell_parent:
            process.tell_parent("defers")
        return b"\1" in call.all_gather(b"\1" if signals.received else b"\0")
