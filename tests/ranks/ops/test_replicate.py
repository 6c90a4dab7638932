"""`replicate`, compared with one process that trains on the whole batch."""

import copy
import gc
import importlib
import io
import multiprocessing
import pickle
import signal
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import omnidist
from omnidist import DesyncError, MismatchError, OmnidistError, get_rank, replicate, world_size
from omnidist.arrays.digests import fingerprint
from support.ranks import agreed, assert_same, bits, grads, mlp, noise, own, python_path

ROWS = 6


def rows(rank=None, step=0):
    return noise(100 * step + (get_rank() if rank is None else rank), ROWS, 4)


def all_rows(size, step=0):
    return torch.cat([rows(rank, step) for rank in range(size)])


def simple(model, batch):
    model(batch(0)).square().mean().backward()


def twice(model, batch):
    for step in range(2):
        model(batch(step)).square().mean().backward()


def checkpointed(model, batch, reentrant=False):
    hidden = checkpoint(model[0], batch(0).requires_grad_(), use_reentrant=reentrant)
    out = checkpoint(model[1:], hidden, use_reentrant=reentrant)
    (out + model[2].bias).square().mean().backward()


def checkpointed_reentrant(model, batch):
    checkpointed(model, batch, reentrant=True)


def penalised(model, batch):
    x = batch(0).requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (model(x).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()


def of_some_inputs(model, batch):
    model(batch(0)).square().mean().backward(inputs=[model[0].weight])


def retained(model, batch):
    out = model(batch(0))
    out.mean().backward(retain_graph=True)
    out.square().mean().backward()


PASSES = [simple, twice, checkpointed, checkpointed_reentrant, penalised, of_some_inputs, retained]


@pytest.mark.parametrize("passes", PASSES)
def test_gradients_are_those_of_one_process_on_the_whole_batch(pool, passes):
    def run():
        model = mlp(get_rank())
        replicate(model)  # The result need not be kept.
        gc.collect(0)
        passes(model, lambda step: rows(step=step))
        return grads(model)

    whole = mlp(0)
    passes(whole, lambda step: all_rows(pool.size, step))
    torch.testing.assert_close(agreed(pool, run), grads(whole))


def test_the_bits_are_those_of_avg_grads_on_either_path(several):
    def run():
        by_hand, model = mlp(0), mlp(get_rank() - 1)
        simple(by_hand, lambda step: rows())
        omnidist.avg_grads(by_hand)
        replicate(model, src=1)
        with python_path() if get_rank() else torch.enable_grad():
            simple(model, lambda step: rows())
        assert_same(grads(model), grads(by_hand))

    several.run(run)


def test_clipping_sees_the_average(pair):
    def run():
        x = torch.zeros(2, requires_grad=True)
        replicate(x)
        (x * torch.tensor(own([3.0, 0.0], [0.0, 4.0]))).sum().backward()
        nn.utils.clip_grad_norm_(x, 1)
        return x.grad

    assert agreed(pair, run).tolist() == pytest.approx([0.6, 0.8])


def test_an_infinity_on_one_rank_makes_all_skip_the_step(pair):
    def run():
        x = torch.ones(1, requires_grad=True)
        replicate(x)
        optimizer, scaler = torch.optim.SGD([x], 1), torch.amp.GradScaler("cpu", init_scale=8)
        seen = []
        for slope in (own(1, torch.inf), own(1, 2)):
            optimizer.zero_grad()
            scaler.scale((x * slope).sum()).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            seen.append((x.item(), scaler.get_scale()))
        return seen

    assert agreed(pair, run) == [(1, 4), (-0.5, 4)]


def test_twin_critics_are_averaged_separately(pair):
    def run():
        a, b = mlp(1), mlp(2)
        replicate(a), replicate(b)
        first, second = own((a, b), (b, a))
        (first(rows()) + second(rows())).square().mean().backward()
        found = copy.deepcopy((grads(a), grads(b)))
        with pytest.raises(MismatchError) as caught:
            first(rows()).sum().backward()
        return found, str(caught.value), sys._getframe().f_lineno - 1

    found, message, line = agreed(pair, run)
    a, b, x = mlp(1), mlp(2), all_rows(2)
    (a(x) + b(x)).square().mean().backward()
    torch.testing.assert_close(found, (grads(a), grads(b)))
    assert message.count("backward of replica") == message.count(f"test_replicate.py:{line}\n") == 2


def test_parameters_that_a_rank_misses_count_as_zero_there(pair):
    def run():
        shared, some, none = (torch.ones(1, requires_grad=True) for _ in range(3))
        replicate([shared, some, none])
        own(shared + 4 * some, 3 * shared).sum().backward()
        return shared.grad.item(), some.grad.item(), none.grad

    assert agreed(pair, run) == (2, 2, None)


def test_a_backward_that_misses_the_whole_target_on_one_rank_is_a_mismatch(pair):
    def run():
        x, other = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
        replicate(x)
        with pytest.raises(MismatchError, match=r"(?s)backward of replica.*barrier"):
            own(x, other).sum().backward()
            omnidist.barrier()
        x.grad = None
        (x * get_rank()).sum().backward()
        return x.grad.item()

    assert agreed(pair, run) == 0.5


def test_weights_pauses_and_removal(pair):
    def run():
        x = torch.ones(1, requires_grad=True)
        replica, seen = replicate(x), []

        def backward(*slopes, fresh=True):
            x.grad = None if fresh else x.grad
            (x * own(*slopes)).sum().backward()
            seen.append(x.grad.item())

        replica.weight = own(3, 1)
        backward(2, 6)
        replica.weight = own(0, 5)
        backward(torch.nan, 6)
        replica.weight = None
        with replica.paused():
            with replica.paused():
                backward(1, 3)
            backward(1, 3, fresh=False)
        backward(2, 4, fresh=False)
        seen += torch.autograd.grad(x * own(1, 2), x)[0].tolist()
        replica.remove(), replica.remove()
        backward(1, 2)
        replicate(x)
        replica.remove()  # This must not remove the new replica.
        backward(1, 2)
        return seen

    assert pair.run(run) == [[3, 6, 1, 2, 7, 1, 1, 1.5], [3, 6, 3, 6, 7, 2, 2, 1.5]]


def test_a_replica_still_averages_after_a_backward_that_fails(pair):
    def run():
        model = mlp(0)
        replicate(model)
        hidden = model[0](rows())
        hidden.register_hook(lambda grad: 1 / 0)  # after the last layer has its gradients
        with pytest.raises(ZeroDivisionError):
            model[1:](hidden).sum().backward()
        model.zero_grad()
        simple(model, lambda step: rows())
        return grads(model)

    whole = mlp(0)
    simple(whole, lambda step: all_rows(2))
    torch.testing.assert_close(agreed(pair, run), grads(whole))


def test_a_parameter_that_thaws_or_changes_its_dtype_is_averaged(pair):
    def run():
        layer = nn.Linear(1, 1).requires_grad_(False)
        layer.count = nn.Parameter(torch.tensor(get_rank()), requires_grad=False)
        replicate(layer)
        assert not layer.weight.requires_grad
        layer.double().weight.requires_grad_()
        layer(torch.tensor([1.0 + get_rank()]).double()).backward()
        return layer.weight.grad.item(), layer.bias.grad, layer.count.item()

    assert agreed(pair, run) == (1.5, None, 0)


def test_a_replicated_module_is_unchanged_and_its_copies_are_not_replicated(pair):
    def run():
        model, before = mlp(0), mlp(0)
        model.replica = replicate(model)
        assert vars(model).keys() - {"replica"} == vars(before).keys()
        assert bits(model.state_dict()) == bits(before.state_dict())
        torch.save(model, file := io.BytesIO())
        assert b"omnidist" not in file.getvalue()
        if get_rank():  # on one rank only, so that a collective would be a mismatch
            for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert twin.replica is None
                simple(twin, lambda step: rows())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
                context = multiprocessing.get_context("fork")
                child = context.Process(target=simple, args=(model, lambda step: rows(1)))
                child.start()
            child.join(60)
            assert child.exitcode == 0
        omnidist.barrier()

    pair.run(run)


def test_nothing_keeps_the_model_alive(pools):
    def run():
        model = mlp(0)
        replica = replicate(nn.ModuleList([model]))  # The container need not stay alive.
        simple(model, lambda step: rows())
        result, weight = bits(grads(model)), weakref.ref(model[0].weight)
        del model
        assert weight() is None
        gone = weakref.ref(replica)
        replica.remove()
        del replica
        assert gone() is None
        return result

    first, second = pools(2, "shm").run(run)
    assert first == second


def test_a_replica_keeps_its_group(pools):
    def run():
        x, y = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
        with omnidist.split(get_rank() // 2) as team:
            for _ in range(1 + team.ranks[0]):  # The teams make different numbers of them.
                replicate(x).remove()
            replicate(x)
        replicate(y)
        with omnidist.alone():
            ((x + y) * omnidist.everyone().rank).sum().backward()
        return x.grad.item(), y.grad.item()

    assert pools(3, "shm").run(run) == [(0.5, 1), (0.5, 1), (2, 1)]


# On a GPU, a backward pass ends in one of torch's threads. On the CPU, torch does the same once
# passes are nested 60 deep.
IN_TORCHS_THREAD = """
        import threading
        if fork(2):
            sys.exit()

        def nested(last):
            threads, leaf = [], torch.ones(1, requires_grad=True)
            probe = leaf * 1
            probe.register_hook(lambda grad: threads.append(threading.current_thread()))
            probe.backward()
            if threads != [threading.main_thread()]:
                return last()
            def deeper(grad):
                with torch.enable_grad():
                    nested(last)
            leaf.register_hook(deeper)
            leaf.sum().backward()
"""


def test_ctrl_c_reaches_the_save_while_a_rank_waits_in_a_thread_of_torchs(jobs):
    script = """
        x = torch.ones(1, requires_grad=True)
        replicate(x)
        def wait():
            x.register_post_accumulate_grad_hook(lambda _: report("waits"))
            x.sum().backward()
        try:
            if get_rank():
                nested(wait)
            report("collects")
            time.sleep(300)
        finally:
            save_checkpoint("stopped.pt", {"x": x}, local=get_rank())
    """
    job = jobs.start_script(IN_TORCHS_THREAD + script)
    assert job.wait_for_reports(2) == ["collects", "waits"]
    job.process.send_signal(signal.SIGINT)
    result = job.finish()
    assert result.status == 130 and "killed" not in result.stderr, result.stderr
    with pytest.warns(UserWarning, match="saved at world size 2"):
        assert omnidist.load_checkpoint(jobs.folder / "stopped.pt")[0] == {"x": 1}


def test_a_pass_that_ends_in_a_thread_of_torchs(jobs):
    script = """
        x, team = torch.ones(1, requires_grad=True), split(0)
        replicate(x)
        nested(lambda: (x * get_rank()).backward())
        report(x.grad.item())
        with team:
            nested(lambda: x.sum().backward()) if get_rank() else barrier()
    """
    result = jobs.run(IN_TORCHS_THREAD + script)
    assert result.reports == [0.5, 0.5] and result.status == 1
    assert "DeadlockError" in result.stderr
    assert f"backward of replica 1 at {jobs.line_of('x.sum()')}" in result.stderr


def test_bad_targets_are_refused_and_change_nothing(pool):
    def run():
        model = mlp(get_rank())
        replicate(model[0])
        before = model[2].weight.clone()
        with pytest.raises(ValueError, match=r"'0\.weight' is replicated already"):
            replicate(model)
        with pytest.raises(TypeError, match="computed from other tensors"):
            replicate(model[2].weight * 2)
        with pytest.raises(ValueError, match="src must be a rank"):
            replicate(model[2], src=world_size())
        assert_same(model[2].weight, before)
        replicate(model[2].parameters())
        simple(model, lambda step: rows(omnidist.get_rank()))
        return grads(model)

    agreed(pool, run)


@pytest.mark.parametrize(
    ("slopes", "options", "warned"),
    [
        ((1, 2, 2), {}, True),
        ((1, 2, 3), {}, False),
        ((0, 0, 0), {}, False),
        ((torch.inf, torch.inf, 1), {}, False),
        ((2, 2, 2), {"check": False}, False),
    ],
)
def test_equal_first_gradients_get_one_warning(pools, slopes, options, warned):
    def run():
        x = torch.ones(3, requires_grad=True)
        replicate(x, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                (x * own(*slopes)).sum().backward()
        return [(str(each.message), each.filename) for each in caught]

    first, *others = pools(3, "shm").run(run)
    assert others == [[], []] and len(first) == warned
    for message, file in first:
        assert "ranks 1-2" in message and "seed_all" in message and file == __file__


def steps_until_desync(model, lr, **options):
    replicate(model, **options)
    return lambda: _step(model, torch.optim.SGD(model.parameters(), lr))


def _step(model, optimizer):
    lr = optimizer.defaults["lr"]
    for step in range(1, 211):
        optimizer.param_groups[0]["lr"] = lr if step > 10 else 0.01
        optimizer.zero_grad()
        try:
            simple(model, lambda _: rows(step=step))  # noqa: B023
        except DesyncError as error:
            return step, str(error)
        optimizer.step()
    return None, ""


@pytest.mark.slow
def test_drift_is_found_within_100_averages(pair):
    def run():
        model = mlp(0).append(nn.BatchNorm1d(2))
        replaced = mlp(0)
        after_replacing = steps_until_desync(replaced, 0.01)
        replaced[2] = nn.Linear(8, 2)
        return (
            steps_until_desync(model, 0.01)(),
            steps_until_desync(mlp(0), own(0.01, 0.02), check=False)(),
            steps_until_desync(mlp(0), own(0.01, 0.0100001))(),
            after_replacing(),
        )

    equal, unchecked, (step, message), (_, of_replaced) = agreed(pair, run)
    assert equal == unchecked == (None, "")
    assert step == 100 and "'0.weight' differs between rank 0 and rank 1" in message
    assert "test_replicate.py" in message and "learning rate" in message
    assert "'2.weight' differs" in of_replaced and "needs a new replicate" in of_replaced


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex128])
def test_a_fingerprint_sees_one_element_and_not_the_layout(dtype):
    tensor = noise(0, 300, 301, dtype=dtype)
    assert fingerprint(tensor) == fingerprint(tensor.t().contiguous().t())
    prints = {fingerprint(tensor), fingerprint(-tensor), fingerprint(tensor.flip(0))}
    for index in [(0, 0), (150, 7), (299, 300)]:
        changed = tensor.clone()
        changed[index] *= 1 + torch.finfo(dtype).eps
        prints.add(fingerprint(changed))
    assert len(prints) == 6


def test_replacing_all_trainable_parameters_gets_a_warning(pools):
    def run():
        model, removed, dropped = mlp(0), mlp(0), mlp(0)
        replicate(model), replicate(removed).remove(), replicate(dropped)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for each in model, removed:
                each.load_state_dict(mlp(1).state_dict(), assign=True)
            del dropped
        replicate(model)
        return [(str(each.message), each.filename) for each in caught]

    [(message, file)] = agreed(pools(2, "shm"), run)
    assert "'0.weight' is not averaged" in message and file == __file__


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiled autograd was another thing")
def test_a_compiled_backward_pass_is_refused(pools):
    def run():
        config = importlib.import_module("torch._dynamo.config")
        model = mlp(0)
        with config.patch(trace_autograd_ops=True), pytest.raises(OmnidistError, match="trace_"):
            replicate(model)
        replicate(model)
        with config.patch(compiled_autograd=True), pytest.raises(OmnidistError, match="compiled a"):
            torch.compile(lambda x: model(x).sum().backward(), backend="eager")(rows())
        torch.compiler.reset()

    pools(2, "shm").run(run)


@pytest.mark.slow
def test_a_replica_averages_under_torch_compile(pools):
    def run():
        found = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            model = mlp(0)
            replicate(model)
            simple(torch.compile(model, backend="aot_eager"), lambda step: rows())
            found.append(grads(model))
            whole_step = torch.compile(
                lambda x: model(x).square().mean().backward(), backend="eager"
            )
            for _ in range(12):
                model.zero_grad()
                whole_step(rows())
            found.append(grads(model))
        return found, [str(each.message) for each in caught if each.category is UserWarning]

    whole = mlp(0)
    simple(whole, lambda step: all_rows(2))
    found, warned = agreed(pools(2, "shm"), run)
    torch.testing.assert_close(found, [grads(whole)] * 2)
    assert warned == []
