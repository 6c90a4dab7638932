"""`Queue` and `PublishedParams`."""

import contextlib
import copy
import itertools
import queue as standard
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import omnidist as od
from omnidist import MismatchError, OmnidistError, PublishedParams, Queue, get_rank, recv, send
from support.ranks import (
    bits,
    laid_out,
    linux,
    mlp,
    noise,
    own,
    peak_growth_mib,
    python_path,
    shared_mib,
)


def state_of(model):
    return bits(dict(model.state_dict()))


@torch.no_grad()
def fill(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)


def test_all_items_come_in_each_senders_order_and_then_the_queue_ends(pool):
    def run():
        rank, last = get_rank(), od.world_size() - 1
        with Queue(dst=last, depth=1) as queue:
            for index in range(40):  # On `dst` that is more than the depth.
                assert queue.put((rank, torch.full((index * 500 + 1,), index))) is True
            if rank != last:
                return None
            items = [(src, *item.unique().tolist()) for src, item in queue]
            for timeout in None, 0:
                with pytest.raises(EOFError, match="no other rank is left"):
                    queue.get(timeout)
            return sorted(items, key=lambda item: item[0])

    assert pool.run(run)[-1] == list(itertools.product(range(pool.size), range(40)))


def test_a_put_waits_exactly_while_depth_items_are_unread(pair):
    def run():
        queue = Queue(depth=3)
        if get_rank():
            while queue.put("item"):
                send("put", 0)
            return None
        with queue:
            for gets, puts in (0, 3), (1, 1), (2, 2):
                assert [queue.get() for _ in range(gets)] == ["item"] * gets
                assert [recv().value for _ in range(puts)] == ["put"] * puts
                assert recv(timeout=0.15) is None
        return None

    pair.run(run)


def test_threads_that_take_items_at_once_each_make_room_in_a_queue(pair):
    def run():
        queue = Queue(depth=2)
        if get_rank():
            queue.put(0), queue.put(1)
            recv()
            queue.put(2), queue.put(3)
            return send("there was room for two", 0)
        with ThreadPoolExecutor(2) as threads:
            assert sorted(threads.map(queue.get, [30, 30])) == [0, 1]
        send("go", 1)
        return recv().value

    assert pair.run(run)[0] == "there was room for two"


def test_a_second_init_keeps_a_lone_processs_messages_and_queues():
    first = Queue()
    send("kept", 0)
    od.init()
    second = Queue()
    first.put("item")
    assert (list(second), list(first), recv().value) == ([], ["item"], "kept")


def test_a_container_is_read_anew_at_each_copy(pair):
    def run():
        tensors = {"a": torch.zeros(2), "b": torch.zeros(2)}
        params = PublishedParams(tensors.values())
        tensors["b"] = torch.full((2,), 5.0 - get_rank())
        own(params.publish, lambda: params.refresh(1))()
        return tensors["b"].tolist()

    assert pair.run(run) == [[5, 5]] * 2


TARGETS = {
    "module": lambda model: model,
    "generator": lambda model: model.parameters(),
    "list": lambda model: [*model.parameters(), *model.buffers()],
    "state_dict": lambda model: model.state_dict().values(),
    "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=1),
}


@pytest.mark.parametrize("change", ["layer", "parameter", "assign"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_replaced_tensor_is_followed_or_refused_until_it_is_back(pools, target, change):
    def run():
        model = mlp(0)
        layers, state = list(model), model.state_dict(keep_vars=True)
        params = PublishedParams(TARGETS[target](model))
        copy = own(params.publish, lambda: params.refresh(1))
        mlp(1)[0] = nn.Linear(4, 8)  # Another model's changes do not count.
        if get_rank() == 0:
            fill(model, 7)
        elif change == "layer":
            model[0] = nn.Linear(4, 8)
        elif change == "parameter":
            model[2].bias = nn.Parameter(torch.zeros(2))
        else:
            model.load_state_dict(mlp(1).state_dict(), assign=True)
        if get_rank() and target != "module":
            for _ in range(2):
                with pytest.raises(MismatchError, match=r"has been replaced.* the module itself"):
                    copy()
            assert params.version == 0
            model[0] = layers[0]
            model.load_state_dict(state, assign=True)
        return copy(), torch.cat([each.flatten() for each in model.parameters()]).unique().tolist()

    assert pools(2, "shm").run(run) == [(1, [7])] * 2


@pytest.mark.slow
def test_watching_for_replaced_tensors_disturbs_no_wrapper_and_no_compiled_module():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __getattr__(self, name):
            return self._modules["inner"] if name == "inner" else getattr(self.inner, name)

    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total = self.total + x
            return self.total

    model = mlp(0)
    params = PublishedParams(model.parameters())
    model[0] = Wrapper(model[0])
    assert params.publish() == 1
    counter = torch.compile(Counter(), backend="eager", fullgraph=True)
    assert [counter(torch.ones(())).item() for _ in range(2)] == [1, 2]
    model[2] = nn.Linear(8, 2)
    with pytest.raises(MismatchError, match="'2' of a Sequential has been replaced"):
        params.publish()


def test_a_quick_and_a_slow_actor_are_served_in_turn(trio):
    def run():
        rank, queue = get_rank(), Queue(depth=6)
        if rank == 2:
            recv(0)  # until the quick one has filled its share
        if rank:
            for _ in range(own(0, 6, 3)):
                queue.put(rank)
            return send("done", 0)
        recv(1)
        send("go", 2)
        recv(2)
        return [queue.get() for _ in range(9)]

    assert trio.run(run)[0] == [1, 2, 1, 2, 1, 2, 1, 1, 1]


def test_closing_on_dst_releases_the_actors_and_is_final(trio):
    def run():
        with Queue() as queue:
            if get_rank() == 0:
                queue.get()
                time.sleep(0.05)
            else:
                while queue.put(torch.ones(10)):
                    pass
                assert queue.put(1) is False
        queue.close()
        assert queue.put(1) is False
        if get_rank() == 0:
            assert list(queue) == []
            with pytest.raises(EOFError, match="closed"):
                queue.get()
        return od.dist_sum(1).item()

    assert trio.run(run) == [3] * 3


def test_a_timeout_raises_empty_and_closing_wakes_another_thread(pair):
    def run():
        queue, items = Queue(), []
        if get_rank() == 0:
            for timeout in 0, 0.05:
                with pytest.raises(standard.Empty):
                    queue.get(timeout=timeout)
            (thread := threading.Thread(target=lambda: items.extend([*queue, "end"]))).start()
            time.sleep(0.05)
            queue.close()
            thread.join()
        od.barrier()
        return items

    assert pair.run(run)[0] == ["end"]


def test_the_learner_stops_the_job_when_an_actor_is_asked_to(trio):
    def run():
        queue = Queue()
        assert not od.should_stop()
        if get_rank() == 0:
            with queue, od.alone():
                while not od.should_stop():
                    queue.get()
            return "stopped"
        if get_rank() == 2:
            signal.raise_signal(signal.SIGTERM)
        while queue.put(1):
            pass
        return "released"

    assert trio.run(run) == ["stopped", "released", "released"]


def test_queues_and_published_params_keep_their_group_and_do_not_mix(four):
    def run():
        rank, model = get_rank(), mlp(get_rank())
        with od.split(rank % 2):
            queues, params = [Queue(dst) for dst in (0, 1)], PublishedParams(model, src=1)
        od.split(0)  # closes the groups that nobody holds
        with od.alone():
            for index, queue in enumerate(queues):
                queue.put((rank, index))
            if rank >= 2:
                fill(model, rank)
                params.publish()
            params.refresh(1)
            items = sorted(queues[rank // 2].get() for _ in range(2))
        od.barrier()
        return items, model[0].bias[0].item()

    for rank, result in enumerate(four.run(run)):
        assert result == ([(rank % 2, rank // 2), (rank % 2 + 2, rank // 2)], rank % 2 + 2)


def test_misuse_is_refused(pools):
    def run():
        model, rank = mlp(0), get_rank()
        for kind, text, call in [
            (ValueError, "depth must be", lambda: Queue(depth=0)),
            (ValueError, "dst must be", lambda: Queue(dst=2)),
            (MismatchError, "dst=1", lambda: Queue(dst=rank)),
            (ValueError, "src must be", lambda: PublishedParams(model, src=-1)),
            (ValueError, "version must be", lambda: PublishedParams(model, version=-1)),
            (TypeError, "dense", lambda: PublishedParams(torch.ones(2).to_sparse())),
            (MismatchError, "shape", lambda: PublishedParams(nn.Linear(1 + rank, 1))),
        ]:
            with pytest.raises(kind, match=text):
                call()
        queue, params = Queue(), PublishedParams(model, src=1)
        with pytest.raises(OmnidistError, match=own("Only rank 1 can publish", "Only rank 0 can")):
            own(params.publish, queue.get)()
        with pytest.raises(TypeError, match="at_least must be an int or None"):
            params.refresh(1.5)
        for each in queue, params:
            with pytest.raises(TypeError, match="every rank makes its own"):
                copy.deepcopy(each)
        if rank:
            with pytest.raises(TypeError, match="cannot be pickled"):
                params.publish(threading.Lock())
            params.close()
            with pytest.raises(OmnidistError, match="closed"):
                params.publish()
        return params.refresh(1), od.dist_sum(1).item()

    assert pools(2, "shm").run(run) == [(0, 2)] * 2


def awkward_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("nothing", torch.zeros(0))
    model(noise(seed, 5, 3))
    return model


@pytest.mark.parametrize("odd", ["nobody", "the publisher", "the readers", "layouts"])
def test_buffers_tied_parameters_and_replaced_tensors_are_published(trio, odd):
    def run():
        rank, model = get_rank(), awkward_model(get_rank())
        uses_python = odd == ("the publisher" if rank == 1 else "the readers")
        with python_path() if uses_python else contextlib.nullcontext():
            params = PublishedParams(model, src=1, version=own(0, 500, 7))
            states = [(params.version, params.extra, state_of(model))]
            for step in 1, 2:
                model.double().float()  # new memory
                if odd == "layouts" and rank == step:
                    model[0].weight.data = laid_out(model[0].weight.data, "reversed")
                if rank == 1:
                    model.load_state_dict(awkward_model(10 + step).state_dict())
                    extra = {"rate": np.full(step * 5000, step)} if step == 1 else None
                    assert params.publish(extra) == 500 + step
                    if extra:
                        extra["rate"].fill(-1)
                assert params.refresh(at_least=500 + step) == params.version
                states.append((params.version, bits(params.extra), state_of(model)))
                od.barrier()
        assert states == [
            (500, None, state_of(awkward_model(1))),
            (501, bits({"rate": np.full(5000, 1)}), state_of(awkward_model(11))),
            (502, bits(None), state_of(awkward_model(12))),
        ]

    trio.run(run)


def test_publishing_works_at_any_size_and_a_refresh_copies_only_a_new_version(pool):
    def run():
        model = mlp(get_rank())
        params = PublishedParams(model.parameters(), version=3)
        if get_rank() == 0:
            assert [params.publish(step) for step in "abc"] == [4, 5, 6]
        assert (params.refresh(6), params.extra, state_of(model)) == (6, "c", state_of(mlp(0)))
        fill(model, 9)
        assert params.refresh() == params.refresh(-5) == 6
        return model[0].bias.unique().tolist()

    assert pool.run(run) == [[9]] * pool.size


@pytest.mark.parametrize("path", [contextlib.nullcontext, python_path])
def test_autograd_sees_a_refresh_and_a_changed_target_is_refused(pair, path):
    def run():
        model = mlp(0)
        params = PublishedParams(model)
        copy = own(params.publish, lambda: params.refresh(params.version + 1))
        with path():
            loss = model(torch.ones(4)).sum()
            copy()
            if get_rank():
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
            od.barrier()
            if get_rank() == 0:
                params.publish()
            model.half()
            with pytest.raises(
                MismatchError, match=r"has float16.* for '0.weight', but had float32"
            ):
                copy()
            model.float().append(nn.Linear(1, 1))
            with pytest.raises(MismatchError, match="has 6 tensors, but had 4"):
                copy()
            del model[-1]
            od.barrier()
            return params.refresh(2)

    assert pair.run(run) == [2, 2]


def test_readers_get_through_unmixed_while_the_learner_publishes_flat_out(trio):
    def run():
        model = nn.Sequential(*(nn.Linear(150, 150) for _ in range(4)))
        fill(model, 0)
        with PublishedParams(model) as params, Queue() as done:
            if get_rank() == 0:
                with contextlib.suppress(EOFError):
                    while True:
                        fill(model, params.version + 1)
                        params.publish(params.version + 1)
                        with contextlib.suppress(standard.Empty):
                            done.get(timeout=0)
                return
            for _ in range(40):
                version = params.refresh(params.version + 1)
                values = torch.cat([each.flatten() for each in model.parameters()])
                assert values.min() == values.max() == version == params.extra

    trio.run(run)


@linux
def test_a_reader_that_never_refreshes_costs_the_publisher_no_memory(pair):
    def run():
        tensor = torch.zeros(1 << 20)
        params = PublishedParams(tensor)

        def publish():
            for _ in range(100):  # 400 MiB in all
                if get_rank() == 0:
                    params.publish()
                    send("in between", 1)
            od.barrier()

        growth = peak_growth_mib(publish)
        for _ in range(100 * get_rank()):
            recv()
        return growth, params.refresh(100)

    for growth, version in pair.run(run):
        assert growth < 80 and version == 100


@linux
def test_closing_frees_the_versions(pools):
    def run():
        tensor = torch.zeros(1 << 20)
        with PublishedParams(tensor) as params:
            for step in range(5):
                if get_rank() == 0:
                    params.publish(bytes(8 << 20) if step < 2 else None)
            od.barrier()
            held = shared_mib("omnidist-params")
            od.barrier()
        return round(held), shared_mib("omnidist-params")

    assert pools(2, "shm").run(run) == [(8, 0)] * 2
