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


def find_root_cause(ranks: RankProcesses) -> Failure | None:
    """The first failure, as far as is known. None while the job is well."""
    leaving, states = ranks.event_log.leaving, ranks.event_log.states
    # A rank that died without a word gave no warning, so what others recorded is its effect.
    silent = [rank for rank in ranks.statuses if rank not in leaving]
    failures = [each for rank in silent + leaving if (each := _failure_of(ranks, rank))]
    if failures:  # A rank that exits with status 0 may have swallowed the cause.
        for rank, code in ranks.statuses.items():
            if code == 0 and (propagating := states[rank].propagating):
                failures.append(_failure_from_error(rank, propagating, code))
    return min(failures, key=lambda failure: failure.is_secondary, default=None)


def cleanup_report(ranks: RankProcesses, cause: Failure | None) -> Iterator[str]:
    """The lines that go before the cause: what went wrong while the ranks were cleaning up."""
    ranks_by_problem: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, state in sorted(ranks.event_log.states.items()):
        for problem in _cleanup_problems(state, was_told_to_end=rank in ranks.signalled):
            ranks_by_problem[problem].append(rank)
    shown = cause.report if cause else ""
    for (what, why), affected in ranks_by_problem.items():
        if why[1:] not in shown:
            yield f"omnidist: {what} on {name_ranks(affected)}:{why}"


def closing_log_lines(
    ranks: RankProcesses, rank: int, cause: Failure | None, number: int
) -> Iterator[str]:
    """For a rank's log, since the rank has told its failure to the parent and not printed it."""
    if own := cause if cause and cause.rank == rank else _failure_of(ranks, rank):
        yield own.report
    for what, why in _cleanup_problems(ranks.event_log.states[rank]):
        yield f"omnidist: {what}:{why}"
    if number:
        yield f"omnidist: the job was stopped by {name_signal(number)}."
    elif cause and cause.rank != rank:
        yield f"omnidist: the job ended because rank {cause.rank} failed."


def _cleanup_problems(state: RankState, was_told_to_end: bool = False) -> Iterator[tuple[str, str]]:
    """What went wrong in a rank's clean-up, and why, after a space or a line break."""
    if failed := state.failed:
        is_new = was_told_to_end and not failed.is_secondary and failed.status != 130
        if text := failed.cleanup_error or (is_new and failed.text):
            yield "the clean-up failed", f"\n{text.rstrip()}"
    for path, why in state.unsaved.items():
        yield f"save_checkpoint({path!r}) did not finish", f" {why}"


def _failure_of(ranks: RankProcesses, rank: int) -> Failure | None:
    state, code = ranks.event_log.states[rank], ranks.statuses.get(rank)
    if state.failed:
        return _failure_from_error(rank, state.failed)
    if aborted := state.aborted:
        return Failure(rank, aborted.status, aborted.text, aborted.is_secondary)
    if code is None:
        return None
    if rank in ranks.signalled:  # Its status is our doing.
        is_cut_short = code and (state.is_cleaning_up or rank in ranks.event_log.leaving)
        return (
            _failure_from_error(rank, state.propagating)
            if state.propagating and is_cut_short
            else None
        )
    if code < 0:
        return _failure_from_signal(ranks, rank, -code)
    if code > 128 and _crash_stack(ranks, rank):  # as a shell script passes it on
        return _failure_from_signal(ranks, rank, code - 128)
    if state.propagating and (code or (state.is_cleaning_up and not state.is_exiting)):
        return _failure_from_error(
            rank, state.propagating, code
        )  # With status 0, it has used os._exit.
    return _failure_from_error(rank, RankError(code, "", False)) if code else None


def _failure_from_error(rank: int, error: RankError, code: int | None = None) -> Failure:
    """`code` is that with which the rank then exited."""
    status = (code or error.status) % 256 or 1
    if not error.text:
        return Failure(rank, status, f"omnidist: rank {rank} exited with status {status}.")
    how = "" if code in (None, error.status) else f", and exited with status {code}"
    report = f"omnidist: rank {rank} failed{how}:\n{error.text.rstrip()}"
    return Failure(rank, status, report, error.is_secondary)


def _crash_stack(ranks: RankProcesses, rank: int) -> str:
    """The stack at which native code crashed, if it did."""
    with contextlib.suppress(OSError):
        return (ranks.folder / f"crash-{rank}").read_text(errors="replace")
    return ""


def _failure_from_signal(ranks: RankProcesses, rank: int, number: int) -> Failure:
    stack, name = _crash_stack(ranks, rank), name_signal(number)
    hint = " If nobody sent that, the system ran out of memory." if name == "SIGKILL" else ""
    return Failure(rank, 128 + number, f"{stack}omnidist: rank {rank} was killed by {name}.{hint}")
