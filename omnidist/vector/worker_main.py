"""Runs in a worker: answers the caller's requests until the vector ends, and then cleans up."""

import faulthandler
import functools
import io
import json
import os
import pickle
import signal
import sys
from typing import Any, NamedTuple

from omnidist.cluster.roles import VECTOR_WORKER_VARIABLE
from omnidist.errors import print_to_stderr
from omnidist.runtime.process import process
from omnidist.system import processes
from omnidist.system.signals import JOB_SIGNALS
from omnidist.vector import channel, codec, context
from omnidist.vector.batch import Failure, Reply


class Address(NamedTuple):
    """Tells a worker how to reach its caller."""

    caller: int  # its pid
    number: int
    workers: int
    yields: bool  # whether to yield the core for a moment before sleeping
    token: str  # It makes the address unique, so that it also marks the worker's descendants.
    # These are files, each by its descriptor or else its path.
    counters: int | str
    arrays: int | str
    mailbox: int | str
    log: int | str  # It gets one line for `LocalPeer`, and then the stack of any crash.

    def descriptors(self) -> list[int]:
        files = self.counters, self.arrays, self.mailbox, self.log
        return [each for each in files if isinstance(each, int)]


class Server:
    """Runs the caller's requests on this worker's batch of environments."""

    def __init__(self, address: Address):
        self._address, self._is_ending = address, False
        self._batch: Any = None  # The first request brings it.
        self._arrays = channel.open_file(address.arrays)
        with channel.open_file(address.counters) as counters:
            rows = channel.map_counters(counters, address.workers)
        self._requests, self._replies, short = (each[address.number, None] for each in rows)
        self._mailbox = channel.Mailbox(channel.open_file(address.mailbox), short[0])

    def serve(self) -> None:
        endpoint = channel.Endpoint(self._replies, self._requests, lead=1)
        yields = self._address.yields
        while True:
            value = endpoint.wait(yields)
            while value is None:
                self.exit_if_ended()
                value = endpoint.wait(False)
            endpoint.post(self._answer(value))

    def _answer(self, value: int) -> int:
        """Run one request, and return the length of the reply. A negative value is a step."""
        try:
            reply = self._batch.step_from_arrays(value) if value < 0 else self._run_message(value)
            data = reply and codec.dump_reply(reply, is_step=value < 0)
        except Exception as error:  # It is in no one environment, and no restart would cure it.
            data = codec.dump_reply(Reply({}, (), [], [Failure((), error, False)]), is_step=False)
        return self._mailbox.write(data) if data else 0

    def _run_message(self, length: int) -> Any:
        message = self._mailbox.read(length)
        if self._batch is None:
            setup, message = pickle.loads(message)
            self._mailbox.file.truncate(0)  # The factories may hold much data.
            self._batch, specs = context.load_batch(*setup)
            progress = self._replies[0, channel.PROGRESS :].data
            self._batch.connect(functools.partial(channel.map_file, self._arrays), progress, specs)
        return self._batch.run(codec.load_request(message))

    def exit_if_ended(self, *_: object) -> None:
        """Exit if the caller has ended the vector, or has died. Other signals are thus ignored."""
        is_orphan = os.name == "posix" and os.getppid() != self._address.caller
        if (is_orphan or self._requests[0, channel.HAS_ENDED]) and not self._is_ending:
            raise SystemExit

    def close(self) -> None:
        self._is_ending = True
        if reply := self._batch and self._batch.run([("close",)]):
            for failure in reply.failures:
                print_to_stderr(f"omnidist: closing an environment failed with {failure.error!r}")


def main() -> None:
    # In a process group of its own, Ctrl-C misses it, and its children can be found. It stays in
    # the caller's session: Linux schedules sessions apart, and a yield does not cross them.
    if os.name == "posix":
        os.setpgid(0, 0)
    address = Address(*json.loads(os.environ[VECTOR_WORKER_VARIABLE]))
    server = Server(address)
    with open(address.log, "w", buffering=1) as log:
        print(json.dumps(processes.expose_process(os.getpid())), file=log)
        faulthandler.enable(os.dup(log.fileno()), all_threads=False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that lines neither mix nor die in a crash
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    # A handler, unlike SIG_IGN, is not passed on to the processes that an environment starts.
    process.signals.install(JOB_SIGNALS, server.exit_if_ended)
    try:
        if os.name == "posix":  # The caller has blocked them, so that none is fatal before now.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        server.serve()
    finally:
        server.close()
