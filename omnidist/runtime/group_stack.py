"""Tracks the open `with group:` blocks, which decide each thread's and task's current group."""

import contextvars
import threading
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, slots=True)
class _Block:
    group: Any
    frame: object  # identifies the frame that opened the block, without keeping its variables alive
    thread: threading.Thread
    token: Any = None  # from `ContextVar.set`; valid only in the context that opened the block
    is_abandoned: bool = False  # It was closed from another thread or task.


class GroupStack:
    """One stack of blocks per context. An asyncio task starts with a copy of its creator's."""

    def __init__(self) -> None:
        # dynamo cannot trace a ContextVar, so callers read the stack only if this flag is set.
        self.is_used = False
        self._stack = contextvars.ContextVar[tuple[_Block, ...]]("omnidist groups", default=())
        self._open: list[_Block] = []  # of all threads and tasks

    def push(self, group: object, frame: object) -> None:
        block = _Block(group, frame, threading.current_thread())
        self.is_used = True
        block.token = self._stack.set((*self._stack.get(), block))
        self._open.append(block)

    def pop(self, group: object, frame: object) -> None:
        """Close the group's block that `frame` opened, or its innermost if `frame` opened none.

        A generator's block may end out of order, or in another thread or task. An ExitStack may
        enter a block from one frame and leave it from another.
        """
        own = self._stack.get()
        blocks = [block for block in self._open[::-1] if block.group is group]
        if not blocks:  # The block was opened before `os.fork`, or in an earlier `RankPool` task.
            return
        block = max(blocks, key=lambda each: (each.frame == frame, each in own))
        self._open.remove(block)
        token, block.token = block.token, None
        try:
            self._stack.reset(token)  # only as a test that this context opened the block
        except ValueError:
            block.is_abandoned = True  # The stack that holds it cannot be changed from here.
        self._stack.set(tuple([each for each in own if not (each is block or each.is_abandoned)]))

    def innermost(self) -> Any:
        """Return the group that the caller is in, or None if it has entered none."""
        for block in self._stack.get()[::-1]:
            if not block.is_abandoned:
                return block.group
        return None

    def entered_by_other_threads(self) -> list[Any]:
        this = threading.current_thread()
        return [block.group for block in self._open[:] if block.thread is not this]
