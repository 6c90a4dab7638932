"""Defines `save_checkpoint` and `load_checkpoint`. Only the group's rank 0 touches the file."""

import hashlib
import os
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnidist.arrays.transfers import broadcast, gather_scatter
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.checkpoint import archive
from omnidist.checkpoint.codec import decode, encode
from omnidist.checkpoint.emergency import save_with_fallback
from omnidist.checkpoint.random_states import get_random_states, set_random_states
from omnidist.checkpoint.shared_failure import SharedFailure
from omnidist.checkpoint.torch_io import tree_from_bytes, tree_to_bytes
from omnidist.control.supervisor_link import SAVE_IN_PROGRESS
from omnidist.errors import OmnidistError, format_summary, warn_at_call_site
from omnidist.rl.seeding import seed_all
from omnidist.runtime.process import process


@eager
def save_checkpoint(
    path: str | os.PathLike[str], shared: Any, local: Any = None, *, allow_pickle: bool = False
) -> None:
    """Save rank 0's `shared`, and every rank's `local` and global random states, in one file.

    Every rank must call it. Put what is equal on all ranks, such as the model, in `shared`, and
    what differs, such as an environment's state, in `local`. To save dataclasses, enums and other
    classes, pass `allow_pickle=True` here and to `load_checkpoint`.

    Rank 0 writes the file, creates missing folders, and replaces an earlier file atomically. It
    warns if the other ranks pass different paths. If a value cannot be saved or the file cannot be
    written, every rank raises the same error and the earlier file is kept. It is also an error if a
    different rank of this job has written to `path`, so each team needs its own path.

    After Ctrl-C, or a SIGTERM that the script handles, the call also works in a `finally` block,
    even if a collective was interrupted. In the parent process of `fork` it does nothing, unless
    the parent has called `init` since.
    """
    if process.is_parent:
        process.advise_init()
        return
    report, name = process.supervisor_link.report, str(path)
    report(unsaved={name: SAVE_IN_PROGRESS})
    try:
        call, paths = save_with_fallback(lambda: _save(path, shared, local, allow_pickle), name)
    except BaseException as error:
        report(unsaved={name: format_summary(error)})
        raise
    report(unsaved={name: None})
    _warn_if_paths_differ(call, paths)


def _save(path: Any, shared: Any, local: Any, allow_pickle: bool) -> tuple[Call, list[str]]:
    with Call("save_checkpoint") as call:
        path = _check_path(path)
        _check_allow_pickle(allow_pickle)
        prefix = f"cannot save the checkpoint {path}{call.group.in_group_phrase}"
        with SharedFailure(call, prefix, (TypeError, ValueError)) as results:
            trees = encode({"shared": shared}, allow_pickle) if call.rank == 0 else {}
            own_values = {"local": local, "random": get_random_states()}
            own = tree_to_bytes(encode(own_values, allow_pickle))
            results.append((len(own), path))
        lengths, paths = map(list, zip(*results, strict=True))
        with SharedFailure(call, prefix):
            ranks = [own, *map(_empty_bytes, lengths[1:] if call.rank == 0 else ())]
        gather_scatter(call, ranks[1:] if call.rank == 0 else ranks, lengths, 0, to_root=True)
        with SharedFailure(call, prefix):
            if call.rank == 0:
                _claim_path(path)
                archive.write(path, {**trees, "ranks": ranks})
    return call, paths


@eager
def load_checkpoint(
    path: str | os.PathLike[str], *, allow_pickle: bool = False
) -> tuple[Any, Any] | None:
    """Restore the global random states and return `(shared, local)`; or None if there is no file.

    Every rank must call it, but only rank 0 needs access to the file. Tensors load on the CPU. If
    the file cannot be used, every rank raises the same `OmnidistError`. If a different number of
    ranks saved the file, `local` is None, the random generators get new seeds, and rank 0 warns.

    Objects that were saved by pickle need `allow_pickle=True`. Pass it only for a file that you
    trust, since unpickling can run any code. Without it, no code from the file runs.
    """
    with Call("load_checkpoint") as call:
        path = _check_path(path)
        _check_allow_pickle(allow_pickle)
        prefix = f"cannot load the checkpoint {path}{call.group.in_group_phrase}"
        trees, ranks, messages = {}, [], []
        paths = [os.fsdecode(bytes(each)) for each in call.all_gather(os.fsencode(path))]
        with SharedFailure(call, prefix) as results:
            if call.rank == 0 and (content := archive.read(path)):
                trees, ranks = content, content.pop("ranks")
                same_size = len(ranks) == call.size
                if call.size > 1:  # Message 0 goes to all ranks, and message n to rank n.
                    messages = [tree_to_bytes(trees), *(ranks[1:] if same_size else [])]
                seed = None if same_size else _fresh_seed(ranks[0], call.size)
                results.append((len(ranks), seed, [len(message) for message in messages]))
        if not results:
            _warn_if_paths_differ(call, paths)
            return None
        saved_size, seed, lengths = results[0]
        with SharedFailure(call, prefix):
            if call.rank != 0:
                messages = [_empty_bytes(lengths[at]) for at in (0, call.rank) if at < len(lengths)]
        broadcast(call, messages[:1], 0)
        if len(lengths) > 1:
            gather_scatter(call, messages[1:], lengths, 0, to_root=False)
        with SharedFailure(call, prefix):
            trees = trees if call.rank == 0 else tree_from_bytes(messages[0])
            shared, own = decode(trees, allow_pickle)["shared"], {}
            if seed is None:
                own_bytes = ranks[0] if call.rank == 0 else messages[1]
                own = decode(tree_from_bytes(own_bytes), allow_pickle)
        # This comes last, so that no rank's random state changes if one rank cannot decode.
        with SharedFailure(call, prefix):
            if seed is None:
                set_random_states(own["random"])
            else:
                seed_all(seed)
    _warn_if_paths_differ(call, paths)
    if seed is not None and call.rank == 0:
        warn_at_call_site(
            f"{path} was saved at world size {saved_size}, and is loaded at {call.size}"
            f"{call.group.in_group_phrase}: `shared` is whole, but `local` is None and the "
            "random streams start afresh."
        )
    return shared, own.get("local")


def _warn_if_paths_differ(call: Call, paths: list[str]) -> None:
    others = [path for path in paths if os.path.normpath(path) != os.path.normpath(paths[0])]
    if others and call.rank == 0:
        warnings.warn(
            f"{call.name} was given different paths{call.group.in_group_phrase}, and uses only "
            f"{paths[0]}, not {others[0]}. One file serves all ranks: save what each has of its "
            "own as `local=`.",
            stacklevel=4,
        )


def _empty_bytes(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")


def _claim_path(path: str) -> None:
    """Raise if another rank has written `path`, on any host: hosts may share a file system."""
    peers = process.world and process.world.peers
    if not peers:
        return
    rank = peers.detector.rank
    file = os.fsencode(f"{peers.generation} {os.path.realpath(path)}")
    key = f"checkpoint/{hashlib.sha256(file).hexdigest()[:32]}"
    writer = peers.torch_store.request(lambda store: store.compare_set(key, "", str(rank)))
    if writer and int(writer) != rank:
        raise OmnidistError(
            f"rank {int(writer)} writes the same file as rank {rank}, and one would overwrite the "
            "other's. Give each team a path of its own."
        )


def _check_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    name = os.path.expanduser(os.fsdecode(path))
    if not os.path.basename(name):
        raise ValueError(f"path must name a file, not {name!r}")
    return name


def _check_allow_pickle(allow_pickle: object) -> None:
    if not isinstance(allow_pickle, bool | np.bool_):  # The string "false" would count as true.
        raise TypeError(f"allow_pickle must be True or False, not {allow_pickle!r}")


def _fresh_seed(saved: Tensor, size: int) -> int:
    """Derive a seed from the saved bytes: it is repeatable, but not the run's first seed."""
    return int.from_bytes(hashlib.sha256(saved.numpy().data).digest()[:16], "little") + size
