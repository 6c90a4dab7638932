"""Values to save in checkpoints, and checks of what is loaded."""

import argparse
import collections
import dataclasses
import enum
import os
import random
import types

import numpy as np
import pytest
import torch

import omnidist
from omnidist import OmnidistError, load_checkpoint, save_checkpoint
from support.jobs import FIXTURES

VERSION_1 = FIXTURES / "checkpoint_v1.pt"


def every_kind():
    """Return the `shared` value of checkpoint_v1.pt, which uses every tag of the format.

    Neither this value nor that file may ever change.
    """
    weights = collections.OrderedDict(weight=torch.arange(6.0).reshape(2, 3).T)
    weights._metadata = collections.OrderedDict([("", {"version": 2})])
    return {
        "weights": weights,
        "plain": [None, True, -(2**63), -0.0, float("nan"), "é回\udc80", {}, []],
        "ints": [2**63, 2**127 + 1, -(2**5000)],
        "tuples": ((), ("int", "ff"), (1, [(2,)])),
        "keys": {1: 0, (2, "a"): 1, None: 2, b"k": 3, np.int8(4): 4},
        "sets": [{1}, frozenset([(2, 3)])],
        "bytes": [b"", b"\0\xff", bytearray(b"ab"), bytes(range(256)) * 5],
        "recent": collections.deque([1.5, (2,)], maxlen=5),
        "milestones": collections.Counter([30, 80, 80]),
        "complex": 1 - 2j,
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
        "tensors": [
            torch.tensor(1.5, dtype=torch.bfloat16),
            torch.zeros(0, 3, dtype=torch.bool),
            torch.tensor([1j]),
            torch.nn.Parameter(torch.ones(2)),
            torch.ones((), requires_grad=True),
        ],
        "arrays": [
            np.arange(6, dtype=">u2").reshape(2, 3)[:, ::2],
            np.array(0.5),
            np.zeros((0, 2), np.float16),
            np.array(["a", "回"]),
            np.array([(1, 2.0)], [("action", "i1"), ("reward", "f4")]),
        ],
        "scalars": [np.float64(0.1), np.bool_(True), np.uint64(2**64 - 1), np.str_("a")],
    }


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.requires_grad) == (expected.dtype, expected.requires_grad)
        assert actual.layout == expected.layout
        assert torch.equal(actual.to_dense(), expected.to_dense())
    elif isinstance(expected, np.ndarray):
        assert actual.flags.writeable
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, np.random.Generator):
        assert_same(actual.bit_generator.state, expected.bit_generator.state)
    elif isinstance(expected, argparse.Namespace | types.SimpleNamespace):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert getattr(actual, "default_factory", 0) is getattr(expected, "default_factory", 0)
        assert_same(list(actual.items()), list(expected.items()))
        assert_same(getattr(actual, "_metadata", None), getattr(expected, "_metadata", None))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected)


def draws():
    return random.gauss(0, 1), np.random.normal(), torch.randn(1).item()


def error_of(function, *arguments):
    """Return the type and text of a call's error, and check that the group still works."""
    with pytest.raises((OmnidistError, TypeError, ValueError)) as caught:
        function(*arguments)
    omnidist.barrier()
    return caught.type, str(caught.value)


def the_same(results):
    assert results == [results[0]] * len(results)
    return results[0]


def with_storage_of(length, tensor):
    tensor.untyped_storage().resize_(length)
    return tensor


class Boom:
    """Unpickling this would make a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Algorithm(enum.Enum):
    PPO = 1
    SAC = 2


@dataclasses.dataclass
class Config:
    algorithm: object = Algorithm.PPO
    extra: object = None


def version_of(path):
    return torch.load(path, weights_only=True)["version"]


def saving(*arguments):
    save_checkpoint(*arguments, allow_pickle=True)


def loading(path):
    return load_checkpoint(path, allow_pickle=True)
