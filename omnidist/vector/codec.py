"""Pickles a vector's requests and replies, so that the script's classes survive the round trip.

When cloudpickle loads a class that the process already has, it overwrites that class's methods and
globals with the copies. So a reply names a class of the script by its id. A request cannot, since a
restarted worker may not have the class; the worker ignores the copy if it has.
"""

import contextlib
import io
import operator
import pickle
import pkgutil
from collections import ChainMap
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from omnidist.errors import UNPICKLABLE, OmnidistError
from omnidist.launcher import tasks
from omnidist.launcher.tasks import PackedError
from omnidist.rl.sub_envs import WORKER_REDUCERS
from omnidist.vector import standalone
from omnidist.vector.batch import Failure, Reply

_sent_classes: dict[int, type] = {}  # the classes that this process has sent by value, by id
_received_classes: dict[type, int] = {}  # in a worker: its copies of them, and their ids


class _Pickler(tasks.Pickler):
    dispatch_table = ChainMap(WORKER_REDUCERS, tasks.Pickler.dispatch_table)  # noqa: RUF012

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, BaseException) and _has_own_arguments(type(obj)):
            return _make_error, (type(obj), obj.args), vars(obj)
        return super().reducer_override(obj)


class _RequestPickler(_Pickler):
    def __init__(self, file: io.BytesIO):
        super().__init__(file)
        self.by_value: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.by_value[id(obj)] = obj
        return reduced


class _ReplyPickler(_Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _received_classes:
            return _find_sent_class, (_received_classes[obj],)
        # cloudpickle would copy these, since their module is not in `sys.modules`.
        if isinstance(obj, type | FunctionType) and standalone.is_from_loaded_module(obj):
            return pkgutil.resolve_name, (f"{obj.__module__}:{obj.__qualname__}",)
        return super().reducer_override(obj)


class _RequestUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in standalone.NAMES:
            return operator.attrgetter(name)(standalone.load(module))
        found = super().find_class(module, name)
        if name != "_class_setstate":
            return found
        # This is cloudpickle's function that fills in a class, whether it is new or not.
        return lambda kind, state: kind in _received_classes or found(kind, state)


def dump_request(request: object, what: str = "an argument") -> bytes:
    """Pickle a request, or raise a `TypeError` that says that `what` cannot be pickled."""
    pickler = _RequestPickler(file := io.BytesIO())
    try:
        pickler.dump(request)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled for the workers: {error}") from error
    pickler.dump(dict(pickler.by_value))
    _sent_classes.update(pickler.by_value)
    return file.getvalue()


def load_request(data: bytes) -> Any:
    unpickler = _RequestUnpickler(io.BytesIO(data))
    request = unpickler.load()
    _received_classes.update({copy: key for key, copy in unpickler.load().items()})
    return request


def dump_reply(reply: Reply, is_step: bool) -> bytes:
    """Pickle a reply, or raise a `TypeError` that says that it cannot be pickled."""
    values, infos, objects, failures, _ = reply
    errors: Any = failures and [
        (each.indices, PackedError.of(each.error, _dump_by_value), each.needs_restart)
        for each in failures
    ]
    fields = values, infos, objects, errors
    if is_step:  # Infos are nearly always plain values, for which this is several times as fast.
        with contextlib.suppress(*UNPICKLABLE):
            return pickle.dumps(fields, pickle.HIGHEST_PROTOCOL)
    try:
        return _dump_by_value(fields)
    except UNPICKLABLE as error:
        raise TypeError(f"an environment's result cannot be pickled: {error}") from error


def load_reply(data: bytes, worker: int) -> Reply:
    values, infos, objects, errors = pickle.loads(data)
    return Reply(values, infos, objects, errors and [_load_failure(*e) for e in errors], worker)


def _load_failure(indices: Sequence[int], packed: PackedError, needs_restart: bool) -> Failure:
    where = f"in environment {indices[0]}" if indices else "as a worker loaded or sent a value"
    error = packed.unpack("an environment", where, OmnidistError)
    return Failure(indices, error, needs_restart)


def _dump_by_value(value: object) -> bytes:
    _ReplyPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _find_sent_class(key: int) -> type:
    return _sent_classes[key]


def _has_own_arguments(kind: type[BaseException]) -> bool:
    """Return whether pickle would pass an error's `args` to an `__init__` that takes others."""
    return kind.__reduce__ is BaseException.__reduce__ and isinstance(kind.__init__, FunctionType)


def _make_error(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    return kind.__new__(kind, *args)
