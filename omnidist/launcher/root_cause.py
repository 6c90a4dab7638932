"""Decides which rank's failure ended the job, and writes the report that the parent prints."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from omnidist.control.supervisor_link import RankError
from omnidist.errors import name_ranks
from omnidist.launcher.rank_processes import RankProcesses
from omnidist.launcher.rank_state import RankState
from omnidist.system.signals import describe_killing, name_signal


@dataclass(frozen=True)
class Failure:
    rank: int
    status: int  # as a shell reports it: 128 + N if signal N killed the rank
    report: str
    is_secondary: bool = False  # Another rank may be to blame, and would be reported instead.


def find_root_cause(ranks: RankProcesses) -> Failure | None:
    """Return the first failure known so far, preferring one that is not secondary; or None."""
    leaving, states = ranks.leaving, ranks.states
    # A rank that died without reporting an exit comes first, as it caused the others' errors.
    silent = [rank for rank in ranks.statuses if rank not in leaving]
    failures = [each for rank in silent + leaving if (each := _failure_of(ranks, rank))]
    if failures:  # A rank that exited with status 0 may have caught the error that caused these.
        for rank, code in ranks.statuses.items():
            if code == 0 and (propagating := states[rank].propagating):
                failures.append(_failure_from_error(ranks, rank, propagating, code))
    return min(failures, key=lambda failure: failure.is_secondary, default=None)


def stop_signal_of(ranks: RankProcesses, rank: int) -> int:
    """Return the signal on which `resumable` has made the rank exit, or 0. That is no failure."""
    number = ranks.states[rank].stopped_by
    return number if ranks.statuses.get(rank) == 128 + number else 0


def cleanup_report(ranks: RankProcesses, cause: Failure | None) -> Iterator[str]:
    """Yield lines on what went wrong in the ranks' clean-up, to print before the root cause."""
    ranks_by_problem: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, state in sorted(ranks.states.items()):
        for problem in _cleanup_problems(state, was_told_to_end=rank in ranks.signalled):
            ranks_by_problem[problem].append(rank)
    shown = cause.report if cause else ""
    for (what, why), affected in ranks_by_problem.items():
        if why[1:] not in shown:
            yield f"omnidist: {what} on {name_ranks(affected)}:{why}"


def closing_log_lines(
    ranks: RankProcesses, rank: int, cause: Failure | None, number: int
) -> Iterator[str]:
    """Yield the last lines of a rank's log, including its own failure, which it has reported to the
    parent and not printed. `number` is the signal that ended the job, or 0."""
    if own := cause if cause and cause.rank == rank else _failure_of(ranks, rank):
        yield own.report
    for what, why in _cleanup_problems(ranks.states[rank]):
        yield f"omnidist: {what}:{why}"
    if number:
        yield f"omnidist: the job was stopped by {name_signal(number)}."
    elif cause and cause.rank != rank:
        yield f"omnidist: the job ended because rank {cause.rank} failed."


def _cleanup_problems(state: RankState, was_told_to_end: bool = False) -> Iterator[tuple[str, str]]:
    """Yield (what, why) for each problem in a rank's clean-up. `why` starts with white space."""
    if failed := state.failed:
        is_new = was_told_to_end and not failed.is_secondary and failed.status != 130
        if text := failed.cleanup_error or (is_new and failed.text):
            yield "the clean-up failed", f"\n{text.rstrip()}"
    for path, why in state.unsaved.items():
        yield f"save_checkpoint({path!r}) did not finish", f" {why}"


def _failure_of(ranks: RankProcesses, rank: int) -> Failure | None:
    state, code = ranks.states[rank], ranks.statuses.get(rank)
    if state.failed:
        return _failure_from_error(ranks, rank, state.failed)
    if aborted := state.aborted:
        return Failure(rank, aborted.status, aborted.text, aborted.is_secondary)
    if code is None or stop_signal_of(ranks, rank):
        return None
    if rank in ranks.signalled:  # The parent's signal caused its status.
        is_cut_short = code and (state.is_cleaning_up or rank in ranks.leaving)
        error = state.propagating
        return _failure_from_error(ranks, rank, error) if error and is_cut_short else None
    if code < 0:
        return _failure_from_signal(ranks, rank, -code, _crash_stack(ranks, rank))
    if code > 128 and (stack := _crash_stack(ranks, rank)):  # A shell reports a signal as 128 + N.
        return _failure_from_signal(ranks, rank, code - 128, stack)
    if state.propagating and (code or (state.is_cleaning_up and not state.is_exiting)):
        # If the status is 0, the rank has used os._exit.
        return _failure_from_error(ranks, rank, state.propagating, code)
    return _failure_from_error(ranks, rank, RankError(code, "", False)) if code else None


def _failure_from_error(
    ranks: RankProcesses, rank: int, error: RankError, code: int | None = None
) -> Failure:
    """Describe a rank's error. `code` is the status with which the rank then exited, if it has."""
    status, who = (code or error.status) % 256 or 1, ranks.name([rank])
    if not error.text:
        return Failure(rank, status, f"omnidist: {who} exited with status {status}.")
    how = "" if code in (None, error.status) else f", and exited with status {code}"
    report = f"omnidist: {who} failed{how}:\n{error.text.rstrip()}"
    return Failure(rank, status, report, error.is_secondary)


def _failure_from_signal(ranks: RankProcesses, rank: int, number: int, stack: str) -> Failure:
    report = f"{stack}omnidist: {ranks.name([rank])} {describe_killing(number)}"
    return Failure(rank, 128 + number, report)


def _crash_stack(ranks: RankProcesses, rank: int) -> str:
    """Return the Python stack at which the rank's native code crashed, if it did."""
    with contextlib.suppress(OSError):
        return (ranks.folder / f"crash-{rank}").read_text(errors="replace")
    return ""
