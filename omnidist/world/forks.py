"""What the parent of `fork` remembers. It runs the same script as its ranks, but trains nothing."""

import ast
import functools
import linecache
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from types import CodeType

from omnidist.world.unwinding import chain


class Forks:
    def __init__(self) -> None:
        # By command, and then by call site: how often this process has forked, and its ranks have.
        self.calls: Counter[tuple[str, str]] = Counter()
        self.passed: dict[str, Counter[str]] = {}
        self._lines: dict[CodeType, set[int]] = {}  # at which each caller stood
        self._sources: dict[str, str] = {}  # by file

    def read_sources(self, arguments: Sequence[str]) -> None:
        """Before a job, since its user may edit them while it runs. `arguments` are Python's."""
        if arguments[:1] == ["-c"]:
            self._sources["<string>"] = arguments[1]
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if (file := frame.f_code.co_filename) not in self._sources:
                self._sources[file] = "".join(linecache.getlines(file, frame.f_globals))

    def note_callers(self) -> None:
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            self._lines.setdefault(frame.f_code, set()).add(line)

    def is_cleaning_up(self) -> bool:
        """Whether this thread is exiting, or leaving a `try` or `with` in which it forked.

        After `if fork(4): return` no exception is in flight, and only the source can tell.
        """
        if any(isinstance(error, SystemExit) for error in chain(sys.exc_info()[1])):
            return True
        return any(
            line in _clean_up_lines(self._sources[frame.f_code.co_filename], forked_at)
            for frame, line in traceback.walk_stack(sys._getframe(1))
            for forked_at in self._lines.get(frame.f_code, ())
        )


@functools.cache
def _clean_up_lines(source: str, line: int) -> set[int]:
    """Those that run as the blocks around `line` are left."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it compiled the file.
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It was edited before the fork.
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            for block, before in (node.handlers, node.body), (node.finalbody, [node]):
                if line in _lines_of(before) - _lines_of(block):
                    lines |= _lines_of(block)
        elif isinstance(node, ast.With) and line in _lines_of(node.body):
            lines.update(range(node.lineno, node.body[0].lineno))
    return lines


def _lines_of(block: Iterable[ast.stmt | ast.ExceptHandler]) -> set[int]:
    return {line for node in block for line in range(node.lineno, (node.end_lineno or 0) + 1)}
