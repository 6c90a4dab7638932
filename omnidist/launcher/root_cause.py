"""Which rank failed first, and the last lines that say so."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from omnidist.errors import name_ranks
from omnidist.launcher.event_log import RankError, RankState
from omnidist.launcher.rank_processes import RankProcesses
from omnidist.system.signals import name_signal


@dataclass(frozen=True)
class Failure:
    rank: int
    status: int  # as a shell reports it: 128 + the signal for a signal
    report: str
    is_secondary: bool = False  # It would give way to another rank's own failure.


def find_root_cause(crew: RankProcesses) -> Failure | None:
    """The first failure, as far as is known. None while the job is well."""
    leaving, records = crew.event_log.leaving, crew.event_log.states
    # A rank that died without a word gave no warning, so what others recorded is its effect.
    silent = [rank for rank in crew.statuses if rank not in leaving]
    failures = [each for rank in silent + leaving if (each := _failure_of(crew, rank))]
    if failures:  # A rank that exits with status 0 may have swallowed the cause.
        for rank, code in crew.statuses.items():
            if code == 0 and (unwinding := records[rank].propagating):
                failures.append(_failure_from_error(rank, unwinding, code))
    return min(failures, key=lambda failure: failure.is_secondary, default=None)


def cleanup_report(crew: RankProcesses, cause: Failure | None) -> Iterator[str]:
    """The lines that go before the cause: what went wrong while the ranks were cleaning up."""
    said: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, record in sorted(crew.event_log.states.items()):
        for loss in _cleanup_problems(record, was_told_to_end=rank in crew.signalled):
            said[loss].append(rank)
    shown = cause.report if cause else ""
    for (what, why), ranks in said.items():
        if why[1:] not in shown:
            yield f"omnidist: {what} on {name_ranks(ranks)}:{why}"


def closing_log_lines(
    crew: RankProcesses, rank: int, cause: Failure | None, number: int
) -> Iterator[str]:
    """For a rank's log, since the rank has told its failure to the parent and not printed it."""
    if own := cause if cause and cause.rank == rank else _failure_of(crew, rank):
        yield own.report
    for what, why in _cleanup_problems(crew.event_log.states[rank]):
        yield f"omnidist: {what}:{why}"
    if number:
        yield f"omnidist: the job was stopped by {name_signal(number)}."
    elif cause and cause.rank != rank:
        yield f"omnidist: the job ended because rank {cause.rank} failed."


def _cleanup_problems(
    record: RankState, was_told_to_end: bool = False
) -> Iterator[tuple[str, str]]:
    """What went wrong in a rank's clean-up, and why, after a space or a line break."""
    if failed := record.failed:
        is_new = was_told_to_end and not failed.is_secondary and failed.status != 130
        if text := failed.cleanup_error or (is_new and failed.text):
            yield "the clean-up failed", f"\n{text.rstrip()}"
    for path, why in record.unsaved.items():
        yield f"save_checkpoint({path!r}) did not finish", f" {why}"


def _failure_of(crew: RankProcesses, rank: int) -> Failure | None:
    record, code = crew.event_log.states[rank], crew.statuses.get(rank)
    if record.failed:
        return _failure_from_error(rank, record.failed)
    if aborted := record.aborted:
        return Failure(rank, aborted.status, aborted.text, aborted.is_secondary)
    if code is None:
        return None
    if rank in crew.signalled:  # Its status is our doing.
        is_cut_short = code and (record.is_cleaning_up or rank in crew.event_log.leaving)
        return (
            _failure_from_error(rank, record.propagating)
            if record.propagating and is_cut_short
            else None
        )
    if code < 0:
        return _failure_from_signal(crew, rank, -code)
    if code > 128 and _crash_stack(crew, rank):  # as a shell script passes it on
        return _failure_from_signal(crew, rank, code - 128)
    if record.propagating and (code or (record.is_cleaning_up and not record.is_exiting)):
        return _failure_from_error(
            rank, record.propagating, code
        )  # With status 0, it has used os._exit.
    return _failure_from_error(rank, RankError(code, "", False)) if code else None


def _failure_from_error(rank: int, raised: RankError, code: int | None = None) -> Failure:
    """`code` is that with which the rank then exited."""
    status = (code or raised.status) % 256 or 1
    if not raised.text:
        return Failure(rank, status, f"omnidist: rank {rank} exited with status {status}.")
    how = "" if code in (None, raised.status) else f", and exited with status {code}"
    report = f"omnidist: rank {rank} failed{how}:\n{raised.text.rstrip()}"
    return Failure(rank, status, report, raised.is_secondary)


def _crash_stack(crew: RankProcesses, rank: int) -> str:
    """The stack at which native code crashed, if it did."""
    with contextlib.suppress(OSError):
        return (crew.folder / f"crash-{rank}").read_text(errors="replace")
    return ""


def _failure_from_signal(crew: RankProcesses, rank: int, number: int) -> Failure:
    stack, name = _crash_stack(crew, rank), name_signal(number)
    hint = " If nobody sent that, the system ran out of memory." if name == "SIGKILL" else ""
    return Failure(rank, 128 + number, f"{stack}omnidist: rank {rank} was killed by {name}.{hint}")
