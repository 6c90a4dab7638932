"""Nested mappings: each value gets its own call's result, in a fixed number of exchanges."""

import collections
import enum
import functools
import math
import random
import types
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from torch import tensor

import omnidist as od
from omnidist import MismatchError, get_rank
from omnidist.runtime.group import current_communicator
from support.nccl import LONG, install_mock_nccl, on_nccl, remove_mock_nccl
from support.ranks import Wrapper, agreed, bits, defaults, laid_out, noise, own, python_path

REDUCTIONS = od.dist_sum, od.dist_avg, od.dist_min, od.dist_max


class Role(enum.Enum):
    ACTOR = object()  # Its repr has an address.


class Lazy(Mapping):
    """Makes each value when it is asked for."""

    def __init__(self, make):
        self._make = make

    def __getitem__(self, key):
        return self._make()

    def __iter__(self):
        return iter(["next"])

    def __len__(self):
        return 1


def each(function, value):
    if isinstance(value, Mapping):
        return {key: each(function, item) for key, item in value.items()}
    return function(value)


def keys_of(value):
    return [(key, keys_of(item)) for key, item in value.items()] if type(value) is dict else None


def shuffled(value):
    """Return `value` with its keys in a different order on each rank."""
    if not isinstance(value, dict):
        return value
    items = [(key, shuffled(item)) for key, item in value.items()]
    return dict(random.Random(get_rank()).sample(items, len(items)))


def check_against_single_calls(function, values):
    mapping, before = shuffled(values), bits(values)
    result = function(mapping)
    assert keys_of(result) == keys_of(mapping)
    assert bits(result) == bits(each(function, values))
    assert bits(values) == before
    tensors, given = [], []
    each(tensors.append, result), each(given.append, values)
    for x in tensors:
        assert type(x) is torch.Tensor and x.is_contiguous() and not x.requires_grad
        assert x._base is None and x.untyped_storage().nbytes() == x.nbytes
    tensors += [x for x in given if type(x) is torch.Tensor and not x.is_sparse]
    addresses = [x.data_ptr() for x in tensors if x.numel()]
    assert len(set(addresses)) == len(addresses)
    return result


def alike():
    """Return a nested mapping whose values have the same dtypes on all ranks."""
    rank = get_rank()
    odd = tensor([own(math.nan, -math.nan), own(math.inf, -math.inf), own(0.0, -0.0), 3e38])
    return {
        "floats": {
            dtype: {"noise": noise(rank, 37, 3, dtype=dtype), "odd": odd.to(dtype, copy=True)}
            for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        },
        "ints": {"flags": tensor([True, rank == 1]), "small": np.int8(100), "python": 2**62},
        "strided": laid_out(noise(rank, 3, 5), own("reversed", "stepped")),
        "sparse": (torch.eye(2) * rank).to_sparse(),
        "leaf": torch.ones(2, requires_grad=True),
        "array": np.arange(3, dtype=">f4") * rank,
        "list": [[0.1 * rank], [2]],
        "nothing": {"mapping": {}, "rows": torch.zeros(0, 2), "columns": torch.zeros(2, 0)},
    }


def needing_promotion():
    return {
        "number": own(0, 0.5),
        "weak": own(tensor(1.5).half(), 2),
        "fraction": own(tensor([1, 2], dtype=torch.int8), [0.5, 1]),
        "overflow": own(1e300, np.float32(1)),
        "empty": own([], torch.zeros(0, dtype=torch.int16)),
        "others": alike(),
    }


def test_the_results_are_numpys(pool):
    def batch(rank, rows):
        draw = np.random.default_rng(rank).integers
        return {"obs": {"x": draw(9, size=(rows, 3)).astype("f4")}, "action": draw(9, size=rows)}

    def run():
        calls = *REDUCTIONS, lambda value: od.dist_avg(value, weight=2 ** get_rank())
        results = [call(shuffled(batch(get_rank(), 4))) for call in calls]
        return [*results, od.dist_cat(shuffled(batch(get_rank(), 2 * get_rank())))]

    ranks = range(pool.size)
    weighted = functools.partial(np.average, weights=[2**rank for rank in ranks])
    *reduced, joined = agreed(pool, run)
    for pick in (lambda x: x["obs"]["x"]), (lambda x: x["action"]):
        values = np.stack([pick(batch(rank, 4)) for rank in ranks])
        for result, oracle in zip(
            reduced, [np.sum, np.mean, np.min, np.max, weighted], strict=True
        ):
            np.testing.assert_allclose(pick(result), oracle(values, axis=0), rtol=1e-6)
        rows = np.concatenate([pick(batch(rank, 2 * rank)) for rank in ranks])
        np.testing.assert_array_equal(pick(joined).numpy(), rows, strict=True)


@pytest.mark.parametrize("values", [alike, needing_promotion])
def test_each_value_is_reduced_as_in_a_call_of_its_own(pool, values):
    def run():
        calls = [*REDUCTIONS, lambda value: od.dist_op(value, "product")]
        calls += [functools.partial(od.dist_avg, weight=w) for w in (own(0, 3, 0.1), 0)]
        if current_communicator().transport.name != "shm":  # These are slow, call by call.
            calls = calls[-2:-1]
        return [check_against_single_calls(call, values()) for call in calls]

    agreed(pool, run)


def test_each_value_is_joined_as_in_a_call_of_its_own(pool):
    def run():
        rank = get_rank()
        ragged = {"bytes": torch.ones(rank, 3, dtype=torch.uint8), "z": tensor([1j] * 3).conj()}
        ragged |= {"ragged": noise(rank, 5 - rank, 2), "no columns": torch.zeros(rank + 1, 0)}
        empty_on_rank_0 = {
            "no rows": own([], noise(rank, 2, 3)),
            "none at all": own([], np.ones((0, 4))),
        }
        cases = ragged | alike(), ragged | empty_on_rank_0 | needing_promotion()
        return [check_against_single_calls(od.dist_cat, values) for values in cases]

    agreed(pool, run)


def test_values_that_cross_buckets_and_torchs_modes_give_the_same_results(pair):
    def run():
        large = {key: noise(get_rank(), 700_001) for key in "ab"} | {"z": own(1j, 2)}
        check_against_single_calls(od.dist_avg, large)
        x = tensor([1.0, 2.0])
        values = {"once": x, "again": x, "weak": own(0, 0.5)}
        for call in od.dist_sum, od.dist_cat:
            assert torch.empty(2).copy_(call({"a": Wrapper(x)})["a"][:2]).equal(call(x)[:2])
            expected = bits(each(call, values))
            for mode in (
                *(python_path(), torch.inference_mode(), torch.autocast("cpu")),
                defaults(torch.float64, "meta"),
            ):
                with mode:
                    result = call(values)
                assert bits(result) == expected

    pair.run(run)


def test_the_exchanges_do_not_grow_with_the_keys(pair):
    def exchanges(call, make, keys):
        group = current_communicator()
        before = group.exchanges
        call({key: {"float": noise(0, 2), "other": make()} for key in range(keys)})
        return group.exchanges - before

    def run():
        return [
            [exchanges(call, make, keys) for keys in (1, 60)]
            for call in (od.dist_sum, functools.partial(od.dist_avg, weight=2), od.dist_cat)
            for make in (lambda: noise(1, 3), lambda: own(0, 0.5))
        ]

    counts = agreed(pair, run)
    assert all(few == many for few, many in counts)
    assert counts[::2] == [[1, 1]] * 3


def test_keys_pair_as_in_a_dict_and_stay_the_callers_own(pair):
    def run():
        keys = [
            own(1, np.int64(1)),
            "1",
            b"1",
            own(2.0, 2),
            2.5,
            own(False, 0),
            None,
            (),
            Role.ACTOR,
        ]
        keys += [own("a", np.str_("a")), own(("a", 1), ("a", 1.0)), ("a",), "a']['b"]
        keys += [frozenset(own([0, 8, "x"], ["x", 8, 0])), PurePosixPath("a"), torch.int8]
        mapping = shuffled({key: place for place, key in enumerate(keys)})
        result = od.dist_sum(mapping)
        assert all(new is old for new, old in zip(result, mapping, strict=True))
        assert [result[key] for key in keys] == [2 * place for place in range(len(keys))]

    pair.run(run)


def test_any_mapping_gives_a_dict(pool):
    def run():
        kind = own(types.MappingProxyType, collections.UserDict, collections.ChainMap)
        inner = collections.OrderedDict(a=1)
        value = kind({"x": inner, "y": inner, "z": collections.Counter(), "l": Lazy(lambda: 1)})
        one = tensor(1)
        expected = {"x": {"a": one}, "y": {"a": one}, "z": {}, "l": {"next": one}}
        assert bits(result := od.dist_max(value)) == bits(expected)
        assert keys_of(result) == keys_of(expected)
        assert [call(kind({})) for call in (*REDUCTIONS, od.dist_cat)] == [{}] * 5

    pool.run(run)


@pytest.mark.parametrize("call", [od.dist_sum, od.dist_cat])
def test_a_mismatch_names_the_keys_and_leaves_the_group_usable(several, call):
    many = dict.fromkeys(range(9), 1)
    cases = [
        ({"a": 1, "b": 1}, {"a": 1, "c": 1}, "with value['b'] without value['c']"),
        ({"a": {"b": 1}}, {"a": 1}, "with value['a'] without value['a']['b']"),
        ({1: 1}, {"1": 1}, "with value['1'] without value[1]"),
        ({"a": 1, "b": {}}, {"a": 1}, "without value['b'] = {}"),
        ({}, many, "value[4] and 4 more"),
        ({"a": 1.0}, 1.0, "(a mapping) with value['a']"),
        (np.ones(2), {"a": np.ones(2)}, "(float64, shape (2,))"),
        ([], {}, "(a mapping)"),
        ({"a": 0, "b": {"c": [[1]]}}, {"a": 0.5, "b": {"c": [[1, 2]]}}, "2), in value['b']['c'])"),
        (
            {"a": 0, "b": np.int8(1)},
            {"a": 0.5, "b": np.int16(1)},
            "(int8, shape (), in value['b'])",
        ),
        ({"a": [[1, 2]], "b": [[1]]}, {"a": [[1]], "b": [[1, 2]]}, "in value['a']"),
    ]

    def run():
        messages = []
        for *values, _ in cases:
            with pytest.raises(MismatchError) as caught:
                call(own(*values))
            messages.append(str(caught.value))
        assert od.dist_max({"a": get_rank()}) == {"a": od.world_size() - 1}
        return messages

    for message, (*_, text) in zip(agreed(several, run), cases, strict=True):
        assert text in message and "test_mappings.py" in message


def test_other_calls_and_options_are_a_mismatch_too(pair):
    def run():
        for other in od.barrier, lambda: od.dist_sum({"a": 1}), lambda: od.dist_avg({"a": 1}):
            with pytest.raises(MismatchError, match=r"dist_avg\(a mapping, weighted\)"):
                own(lambda: od.dist_avg({"a": 1}, weight=1), other)()
        if get_rank() == 0:  # Its next call must not pair with the one that the other rank is in.
            with pytest.raises(TypeError):
                od.dist_sum({"a": None})
        with pytest.raises(MismatchError, match="after 1 call that raised"):
            od.dist_sum({"a": 1})
        assert od.dist_sum({"a": 1}) == {"a": 2}

    pair.run(run)


def test_bad_input_is_named_by_its_path(pool):
    def endless():
        return Lazy(endless)

    def run():
        loop = {"x": 1}
        loop["self"] = {"again": loop}
        for kind, value, text in [
            (TypeError, "text", "value['a'][0]: the value must be"),
            (TypeError, [{"b": 1}], "holds a dict"),
            (TypeError, torch.ones(1, device="meta"), "meta"),
            (ValueError, 2**70, "must fit in int64"),
            (ValueError, [[1], [2, 3]], "value['a'][0]: "),
            (ValueError, loop, "['self']['again'] is a mapping that contains itself"),
            (ValueError, endless(), "over 100 levels"),
            (TypeError, {object(): 1}, "cannot recognise"),
            (ValueError, {float("nan"): 1, float("NaN"): 2}, "two keys read"),
        ]:
            for call in od.dist_sum, od.dist_cat:
                with pytest.raises(kind) as caught:
                    call({"a": {0: value}, "b": 1})
                assert text in str(caught.value) and "value['a'][0]" in str(caught.value)
        with pytest.raises(TypeError, match=r"value\['z'\]: the operation 'min' is not defined"):
            od.dist_min({"a": 1, "z": 1j})
        assert od.dist_op({"a": 6}, "band") == {"a": 6}

    pool.run(run)


@pytest.mark.slow
def test_a_mapping_is_a_graph_break(pools):
    def step(x):
        joined = od.dist_cat({"obs": {"x": x * 2}})["obs"]["x"]
        return joined + od.dist_sum({"rows": len(x), "x": x.sum()})["x"]

    def run():
        compiled = torch.compile(step, backend="eager")
        return [compiled(torch.ones(rows + get_rank())).tolist() for rows in (1, 2)]

    assert agreed(pools(2, "shm"), run) == [[5.0] * 3, [7.0] * 5]


def test_a_long_batch_goes_over_nccl(pools):
    def run():
        install_mock_nccl()
        try:
            rank = get_rank()
            with on_nccl(True):
                joined = od.dist_cat({"a": torch.full((LONG * rank,), rank), "b": [True] * rank})
            with on_nccl(True):
                return joined, od.dist_sum({"a": torch.ones(LONG), "b": own(0, 0.5)})
        finally:
            remove_mock_nccl()

    joined, summed = agreed(pools(3, "shm"), run)
    assert joined["a"].tolist() == [1] * LONG + [2] * 2 * LONG and joined["b"].tolist() == [1] * 3
    assert summed["a"].tolist() == [3] * LONG and summed["b"] == 1
