"""Runs a vector's environments in the caller itself, for `workers=0`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from omnidist.vector.batch import IDLE, Batch, Command, Reply


class NoWorkers:
    """Has the interface of `Workers`. It runs its one batch when the reply is asked for."""

    def __init__(self, batch: Batch):
        self._batch = batch
        self._pending: Callable[[], Reply | None] | None = None
        self.pids: list[int] = []
        self.allocate = functools.cache(functools.partial(np.zeros, dtype=np.uint8))

    def open(self) -> None:
        self._batch.connect(self.allocate, [IDLE], {})

    def start(self, number: int, commands: list[Command]) -> None:
        self.post({number: self.pack(commands)})

    def pack(self, commands: list[Command]) -> Any:
        return [each for each in commands if each[0] != "seed_globals"]  # Those are the script's.

    def post(self, messages: dict[int, Any]) -> None:
        self._pending = functools.partial(self._batch.run, messages.get(0, ()))

    def prepare_step(self, expected_seconds: float) -> None:
        """Do nothing, as the step runs in this thread."""

    def post_step(self, code: int) -> None:
        self._pending = functools.partial(self._batch.step_from_arrays, code)

    def receive(self) -> list[Reply]:
        run, self._pending = self._pending, None
        return [reply] if run and (reply := run()) else []

    def close_envs(self) -> list[Reply]:
        self.post({0: [("close",)]})
        return self.receive()

    def end(self) -> None:
        """Do nothing, as there is no process to end."""
