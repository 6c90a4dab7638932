"""Pickles objects under a size limit."""

import io
import pickle
from typing import Any

from omnidist.calls.call import Call
from omnidist.errors import UNPICKLABLE
from omnidist.runtime.process import process
from omnidist.system.lazy import torch

MAX_OBJECT_BYTES = 1 << 30


class LimitedPickler(pickle.Pickler):
    """Pickles one object, and stops as soon as the pickle exceeds `MAX_OBJECT_BYTES`."""

    def __init__(self, **options: Any):
        self._file = _LimitedFile()
        super().__init__(self._file, 5, **options)

    def dumps(self, obj: object) -> bytes:
        try:
            self.dump(obj)
        except UNPICKLABLE as error:
            raise TypeError(f"the value cannot be pickled: {error}") from error
        return b"".join(self._file)


class _LimitedFile(list[Any]):
    length = 0

    def write(self, piece: Any) -> None:
        """Keep a piece without copying it. The pickler passes large data here uncopied too."""
        self.append(piece.raw() if type(piece) is pickle.PickleBuffer else piece)
        self.length += len(self[-1])
        if self.length > MAX_OBJECT_BYTES:
            raise ValueError(
                f"a pickled object may have at most {MAX_OBJECT_BYTES} bytes, but this one has "
                f"{self.length} or more. Tensors and arrays in it do not count."
            )


def gather_small(call: Call, obj: object) -> list[Any]:
    """Return a copy of every rank's `obj`, in one exchange. Only for omnidist's own values."""
    return list(map(pickle.loads, call.all_gather(LimitedPickler().dumps(obj))))


def reduce_storage(storage: Any) -> Any:
    """Pickle a tensor's storage so that a GPU tensor is loaded onto the receiver's own device."""
    untyped = getattr(storage, "_untyped_storage", storage)
    if storage is untyped:  # as for float8: torch can pickle an untyped storage, but not load it
        storage = torch.TypedStorage(wrap_storage=untyped, dtype=torch.uint8, _internal=True)
    load, saved = storage.__reduce__()
    stays = torch.serialization.location_tag(untyped) in ("cpu", "meta")
    return load if stays else _load_on_own_device, saved


def _load_on_own_device(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location=process.device, weights_only=False)
