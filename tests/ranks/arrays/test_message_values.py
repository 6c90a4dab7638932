"""Messages deliver values unchanged. They are compared with NumPy and the sender's value."""

import collections
import contextlib
import dataclasses
import gc
import pickle
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

import omnidist as od
from omnidist import get_rank, recv, send
from omnidist.arrays import codec
from omnidist.calls import serialize
from support.ranks import Wrapper, bits, defaults, laid_out, mlp, noise, python_path

PATHS = [contextlib.nullcontext, python_path]
DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.bool),
    *(torch.complex64, torch.complex128),
]
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Step:
    observation: torch.Tensor
    reward: np.ndarray


class Tagged(torch.Tensor):
    pass


def through(value, sending=contextlib.nullcontext, receiving=contextlib.nullcontext):
    with sending():
        send(value, get_rank())
    with receiving():
        return recv().value


def awkward_values():
    x = noise(1, 6, 5)
    return [
        *(noise(2, 3, 40).abs().mul(3).to(dtype) for dtype in DTYPES),
        *(x[:, 0], x.T, x[2:4], x[0, 0], x[:0], x[:, :0], x[0].expand(3, 5), x._neg_view()),
        *(torch.complex(x, x + 1).conj(), x.clone().requires_grad_() * 2, torch.zeros(1).expand(0)),
        *(x.relu().to_sparse(), x.relu().to_sparse_csr(), noise(3, 70_000)),
        *(x.numpy()[::2, ::-1], np.asfortranarray(x.numpy()), np.array(3), np.zeros((0, 2))),
        *(np.broadcast_to(np.float32(2), (2, 3)), np.arange(4, dtype=">i2"), np.array(["a", "bc"])),
        *(np.arange(3).astype("M8[s]"), np.ones(2, [("a", "i1"), ("b", "f8")]), np.float32(1.5)),
        *(None, True, 2**100, -0.0, "text", b"\x00bytes", bytearray(b"x"), (), {"a": [x, (x,)]}),
    ]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_awkward_values_arrive_as_they_were_on_every_link_and_path(pool):
    def run():
        rank, size = get_rank(), od.world_size()
        for sending in PATHS:
            for receiving in PATHS:
                for value in awkward_values():
                    with sending():
                        send(value, (rank + 1) % size)
                        send([value], (rank + 1) % size)
                    with receiving():
                        alone, [inside] = recv().value, recv().value
                    assert bits(alone) == bits(inside) == bits(value), value
                    assert type(alone) is type(inside) is type(value)
                    assert not getattr(alone, "requires_grad", False)

    pool.run(run)


@given(
    arrays.arrays(arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0)),
    st.data(),
)
def test_any_view_of_any_array_arrives_equal_and_writable(array, data):
    view = np.asarray(array[data.draw(arrays.basic_indices(array.shape))])
    view.flags.writeable = False
    arrived = through({"a": view})["a"]
    assert (arrived.dtype, arrived.shape) == (view.dtype, view.shape)
    for name in view.dtype.names or [...]:  # The padding between fields has no value.
        assert arrived[name].tobytes() == view[name].tobytes()
    assert arrived.flags.writeable and not np.shares_memory(arrived, array)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
TENSORS = st.builds(lambda shape: noise(0, *shape), st.lists(st.integers(0, 2), max_size=17))
TREES = st.recursive(
    LEAVES | TENSORS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


@given(TREES)
@example([-(2**63), 2**63 - 1, 2**63, "\ud800", {(1, 2.5): {None: ()}}])
@example(["x" * 4080, ["y" * 20], list(range(500))])
@example([torch.ones((1,) * 16) for _ in range(127)])
@example([torch.ones(1) for _ in range(200)])
def test_the_extensions_pickle_headers_load_on_both_paths(tree):
    for receiving in PATHS:
        arrived = through(tree, receiving=receiving)
        assert bits(arrived) == bits(tree) and repr(arrived) == repr(tree)


def test_an_object_that_occurs_twice_in_a_tree_arrives_as_one_object():
    x, inner = torch.ones(2), []
    first, second = through([x, x])
    assert first is second
    inner.append(inner)
    arrived = through({"a": inner, "b": inner})
    assert arrived["a"] is arrived["b"] is arrived["a"][0]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("layout", ["plain", "reversed", "stepped", "offset"])
def test_a_received_tensor_is_an_aligned_contiguous_copy(path, layout):
    for length in 1, 7, 100, 100_000:
        tensor = laid_out(noise(0, length, 2), layout)
        arrived = through([tensor], path, path)[0]
        assert arrived.is_contiguous() and arrived.data_ptr() % 64 == 0 and arrived._base is None
        arrived += 1
        assert torch.equal(arrived, tensor + 1)


@pytest.mark.parametrize("path", PATHS)
def test_only_a_views_own_bytes_travel_and_none_in_the_pickle(path):
    table = torch.zeros(1000, 1000)
    for view in table[:, 0], table[5], table.numpy()[:, 0], table[5].as_subclass(Tagged):
        with path():
            [header, *spans], _ = codec.encode_value(Step(view, None))
        assert len(header) < 400 and [length for _, length in spans] == [4000]


@pytest.mark.parametrize("path", PATHS)
def test_structure_classes_and_identity_are_kept(path):
    x, parameter, array = noise(0, 3), nn.Parameter(noise(1, 2)), np.arange(3)
    parameter.grad = torch.ones(2)
    tagged, noted = x.as_subclass(Tagged), x.clone()
    tagged.me, noted.note = tagged, "hello"
    boxed = np.array([None, x], object)
    loop = [Step(x, array), Pair(x, array), parameter, parameter, tagged, noted, boxed]
    loop += [nn.Parameter(x, requires_grad=False), Wrapper(x), array.view(np.recarray), loop]
    step, pair, first, second, tagged, noted, boxed, frozen, wrapper, record, same = arrived = (
        through(loop, path, path)
    )
    assert same is arrived and (type(step), type(pair), type(record)) == (Step, Pair, np.recarray)
    assert step.observation is pair.left is boxed[1] and step.reward is pair.right
    assert first is second and type(first) is type(frozen) is nn.Parameter
    assert (first.requires_grad, first.grad, frozen.requires_grad) == (True, None, False)
    assert type(tagged) is Tagged and tagged.me is tagged and noted.note == "hello"
    for each in step.observation, tagged, noted, frozen, wrapper.inner:
        assert each.tolist() == x.tolist()


@pytest.mark.parametrize("path", PATHS)
def test_a_model_and_its_optimizer_train_on_to_the_same_bits(path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(noise(5, 3, 4)).square().sum().backward()
        optimizer.step()
        return bits(list(model.parameters()))

    model = mlp(0)
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    copies = through((model, optimizer), path, path)
    assert step(*copies) == step(model, optimizer)


@pytest.mark.parametrize("path", PATHS)
def test_torchs_defaults_and_modes_do_not_matter(path):
    tensors = [noise(0, 2, 3).T, noise(1, 100), torch.ones(0)]
    with defaults(torch.float64, "meta"):
        assert bits([each.shape for each in through(tensors, path, path)]) == bits(
            [each.shape for each in tensors]
        )
        arrived = through(tensors, path, path)
    assert bits(arrived) == bits(tensors)
    with torch.inference_mode():
        send(noise(0, 3) * 2, 0)
    assert not recv().value.is_inference()
    assert through(torch.empty(2, device="meta")).is_meta


def test_a_tensor_without_values_is_refused():
    freed = torch.ones(5)
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no values in memory"):
        send(freed, 0)
    assert recv(timeout=0) is None


def test_the_sender_keeps_nothing_and_any_thread_may_drop_a_tensor():
    tensor = torch.ones(100_000)
    gone = weakref.ref(tensor)
    held = [through({"a": tensor})["a"]]
    del tensor
    gc.collect()
    assert gone() is None and held[0].sum() == 100_000
    (thread := threading.Thread(target=held.clear)).start()
    thread.join()
    assert not held


def test_memory_is_used_again_only_when_nothing_is_left_of_its_value():
    views = []
    for index in range(40):
        length = 100_000 - index % 3 * 20_000
        tensor, array = through([torch.full((length,), index), np.full(length, index)])
        assert tensor.data_ptr() % 64 == 0 and (len(tensor), len(array)) == (length, length)
        if index % 4 == 0:
            views.append((index, tensor[5:].numpy(), memoryview(array[::2])))
    for index, first, second in views:
        assert set(first) == set(second) == {index}


def test_the_limit_counts_only_the_pickled_part():
    with mock.patch.object(serialize, "MAX_OBJECT_BYTES", 1000):
        assert through([torch.ones(1000), np.ones(1000)])[1].sum() == 1000
        with pytest.raises(ValueError, match=r"at most 1000 bytes.*Tensors and arrays"):
            send([bytes(2000)], 0)
    assert recv(timeout=0) is None


class Unloadable:
    def __reduce__(self):
        return pickle.loads, (b"",)


def test_values_that_do_not_pickle_or_unpickle_disturb_nothing_else(pair):
    def run():
        queue = od.Queue(depth=1)
        if get_rank():
            for submit in (lambda value: send(value, 0)), queue.put:
                with pytest.raises(TypeError, match="cannot be pickled"):
                    submit([torch.ones(3), threading.Lock()])
                submit(Unloadable())
                submit("next")
            return None
        results = []
        for take in (lambda: recv().value), lambda: next(iter(queue)):
            with pytest.raises(EOFError, match="Ran out of input"):  # not the end of the queue
                take()
            results.append(take())
        return results

    assert pair.run(run)[0] == ["next", "next"]
