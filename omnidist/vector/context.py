"""Carries to a worker its batch, and the caller's state that a new interpreter does not inherit."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from typing import Any, NoReturn

import gymnasium

from omnidist.errors import OmnidistError
from omnidist.system.lazy import garbage_collection_paused
from omnidist.vector import codec
from omnidist.vector.batch import Batch

_is_loading = False  # True while this worker unpickles its factories, and so imports their modules


def dump_batches(batches: list[Batch]) -> list[tuple[Any, ...]]:
    """Return, for each batch, the arguments of `load_batch`."""
    if _is_loading:
        raise OmnidistError(
            "A module makes a parallel vector while it is being imported, and the workers must "
            "import it too. Move the function that makes an environment to another module."
        )
    # A filter for a library's own category would make the worker import that library.
    filters = [each for each in warnings.filters if each[2].__module__ == "builtins"]
    # A library's specs are pickled one by one, so that one that fails to load harms no other. The
    # script's go in one pickle with the factories, so that they share the script's globals.
    of_libraries, of_script = [], []
    for spec, data in map(_dump_spec, gymnasium.registry.values()):
        if b"cloudpickle" in data:  # which names itself wherever it has pickled by value
            of_script.append(spec)
        else:
            of_libraries.append(data)
    what = "env_fns, or a variable that one uses,"
    return [
        (codec.dump_request((batch, of_script), what), of_libraries, list(sys.argv), filters)
        for batch in batches
    ]


def load_batch(
    data: bytes, of_libraries: list[bytes], argv: list[str], filters: list[Any]
) -> tuple[Batch, dict[str, Any]]:
    """Adopt the caller's arguments and filters. Return the batch, and Gymnasium's specs by id."""
    global _is_loading
    sys.argv[:], _is_loading = argv, True
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", ".*Overriding environment")  # See `Batch._build`.
    with garbage_collection_paused():
        batch, specs = codec.load_request(data)
        for each in of_libraries:
            with contextlib.suppress(Exception):  # Only an id that is used needs to load.
                specs.append(codec.load_request(each))
    _is_loading = False
    return batch, {spec.id: spec for spec in specs}


def _dump_spec(spec: Any) -> tuple[Any, bytes]:
    """Return the spec, in a form that works in a worker, and its pickle."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        found = getattr(sys.modules["__main__"], spec.entry_point.partition(":")[2], None)
        spec = dataclasses.replace(spec, entry_point=found or spec.entry_point)
    try:
        return spec, codec.dump_request(spec, f"the registration of {spec.id}")
    except TypeError as error:
        refuse = functools.partial(_refuse, str(error))
        return _dump_spec(type(spec)(spec.id, refuse))


def _refuse(text: str, **_: object) -> NoReturn:
    raise TypeError(text)
