"""Runs a vector's environments in the caller itself, for `workers=0`."""

import functools
from collections.abc import Callable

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
        self.send({number: commands})

    def send(self, requests: dict[int, list[Command]]) -> None:
        # The global streams here are the script's own.
        commands = [each for each in requests.get(0, ()) if each[0] != "seed_globals"]
        self._pending = functools.partial(self._batch.run, commands)

    def send_step(self, code: int) -> None:
        self._pending = functools.partial(self._batch.step_from_arrays, code)

    def receive(self) -> list[Reply]:
        run, self._pending = self._pending, None
        return [reply] if run and (reply := run()) else []

    def close_envs(self) -> list[Reply]:
        self.send({0: [("close",)]})
        return self.receive()

    def end(self) -> None:
        """Do nothing, as there is no process to end."""
