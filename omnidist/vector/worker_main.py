"""Runs in a worker: makes it resemble its caller, and answers requests until the vector ends."""

import contextlib
import dataclasses
import faulthandler
import functools
import io
import json
import os
import signal
import sys
import warnings
from typing import Any, NamedTuple, NoReturn

import gymnasium

from omnidist.cluster.roles import VECTOR_WORKER_VARIABLE
from omnidist.errors import UNPICKLABLE, OmnidistError, print_to_stderr
from omnidist.runtime.process import process
from omnidist.system import processes
from omnidist.system.lazy import garbage_collection_paused
from omnidist.system.signals import JOB_SIGNALS
from omnidist.vector import channel, codec
from omnidist.vector.batch import Failure, Reply

_is_loading = False  # True while this worker unpickles its factories, and so imports their modules


class Address(NamedTuple):
    """Tells a worker how to reach its caller."""

    caller: int  # its pid
    number: int
    workers: int
    yields: bool  # whether to yield the core for a moment before sleeping
    # The counters, the arrays, the mailbox and the log, each by its descriptor or else its path.
    # The log gets one line for `LocalPeer`, and then the stack of any crash.
    files: list[int | str]
    token: str  # It makes the address unique, so that it also marks the worker's descendants.


class Context(NamedTuple):
    """Holds the caller's state that a new interpreter does not inherit."""

    argv: list[str]
    warning_filters: list[Any]
    specs: dict[str, bytes]  # Each is pickled apart, so that one that fails harms no other.

    @classmethod
    def of_caller(cls) -> "Context":
        if _is_loading:
            raise OmnidistError(
                "A module makes a parallel vector while it is being imported, and the workers must "
                "import it too. Move the function that makes an environment to another module."
            )
        # A filter for a library's own category would make the worker import that library.
        filters = [each for each in warnings.filters if each[2].__module__ == "builtins"]
        specs = {name: _dump_spec(spec) for name, spec in gymnasium.registry.items()}
        return cls(sys.argv, filters, specs)

    def apply(self) -> dict[str, Any]:
        """Adopt the arguments and filters, and return the specs."""
        sys.argv[:], specs = self.argv, {}
        warnings.resetwarnings()
        warnings.filters.extend(self.warning_filters)  # type: ignore[attr-defined]
        warnings.filterwarnings("ignore", ".*Overriding environment")  # See `Batch._build`.
        for name, data in self.specs.items():
            with contextlib.suppress(Exception):  # Only an id that is used needs to load.
                specs[name] = codec.load_request(data)
        return specs


def _dump_spec(spec: Any) -> bytes:
    try:
        return codec.dump_request(spec)
    except Exception as error:
        refuse = functools.partial(
            _refuse, f"the registration of {spec.id} cannot be pickled: {error}"
        )
        return codec.dump_request(dataclasses.replace(spec, entry_point=refuse, kwargs={}))


def _refuse(text: str, **_: object) -> NoReturn:
    raise TypeError(text)


class Server:
    """Runs the caller's requests on this worker's batch of environments."""

    def __init__(self, address: Address):
        self._address, self._is_ending = address, False
        self._batch: Any = None  # The first request brings it.
        counters, self._arrays, mailbox = map(channel.open_file, address.files[:3])
        rows = channel.map_counters(counters, address.workers)
        self._requests, self._replies, short = (each[address.number, None] for each in rows)
        self._mailbox = channel.Mailbox(mailbox, short[0])

    def serve(self) -> None:
        endpoint = channel.Endpoint(self._replies, self._requests, lead=1)
        yields = self._address.yields
        while True:
            value = endpoint.wait(yields)
            while value is None:
                self.exit_if_unwanted()
                value = endpoint.wait(False)
            endpoint.post(self._answer(value))

    def _answer(self, value: int) -> int:
        """Run one request, and return the length of the reply. A negative value is a step."""
        try:
            reply = self._batch.step_from_arrays(~value) if value < 0 else self._run_message(value)
            data = reply and self._dump(reply, is_step=value < 0)
        except Exception as error:  # It is in no one environment, and no restart would cure it.
            data = self._dump(Reply({}, (), [], [Failure((), error, False)]), is_step=False)
        return self._mailbox.write(data) if data else 0

    def _run_message(self, length: int) -> Any:
        request = codec.load_request(self._mailbox.read(length))
        if self._batch is None:
            context, batch, request = request
            self._mailbox.file.truncate(0)  # The factories may hold much data.
            self._batch = self._load_batch(context, batch)
        return self._batch.run(request)

    def _load_batch(self, context: Context, data: bytes) -> Any:
        global _is_loading
        _is_loading = True
        with garbage_collection_paused():
            specs, batch = context.apply(), codec.load_request(data)
        _is_loading = False
        progress = self._replies[0, channel.PROGRESS :].data
        batch.connect(functools.partial(channel.map_file, self._arrays), progress, specs)
        return batch

    def _dump(self, reply: Reply, is_step: bool) -> bytes:
        try:
            return codec.dump_reply(reply, is_step)
        except UNPICKLABLE as error:
            raise TypeError(f"an environment's result cannot be pickled: {error}") from error

    def exit_if_unwanted(self, *_: object) -> None:
        """Exit if the caller has ended the vector, or has died. Other signals are thus ignored."""
        is_orphan = os.name == "posix" and os.getppid() != self._address.caller
        if (is_orphan or self._requests[0, channel.PROGRESS]) and not self._is_ending:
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
    with open(address.files[3], "w", buffering=1) as log:
        print(json.dumps(processes.expose_process(os.getpid())), file=log)
        faulthandler.enable(os.dup(log.fileno()), all_threads=False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that a crash loses no line
        sys.stdout.reconfigure(line_buffering=True)
    # A handler, unlike SIG_IGN, is not passed on to the processes that an environment starts.
    process.signals.install(JOB_SIGNALS, server.exit_if_unwanted)
    try:
        if os.name == "posix":  # The caller has blocked them, so that none is fatal before now.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        server.serve()
    finally:
        server.close()
