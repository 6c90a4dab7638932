"""What a checkpoint holds, and that no fault loses one."""

import collections
import contextlib
import os
import random
import resource
import signal
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import omnidist
from omnidist import OmnidistError, get_rank, load_checkpoint, save_checkpoint, seed_all
from support.checkpoints import (
    VERSION_1,
    Boom,
    assert_same,
    draws,
    error_of,
    every_kind,
    the_same,
    with_storage_of,
)


def warnings_of(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments)
    assert all(each.filename == __file__ for each in caught)
    return result, [str(each.message) for each in caught]


def test_everything_comes_back_though_only_rank_0_sees_the_file(pool, tmp_path):
    def run():
        rank = get_rank()
        path = tmp_path / "new" / f"folder of {rank}" / "[c].pt"
        nothing, said = warnings_of(load_checkpoint, path)
        assert nothing is None
        seed_all(5)
        draws()  # leaves a spare Gaussian in each generator
        local = {"rank": rank, "replay": np.full(1_500_000 * rank, rank, np.uint8)}
        shared = every_kind() if rank == 0 else lambda: "unused"
        said += warnings_of(save_checkpoint, path, shared, local)[1]
        expected = draws()
        seed_all(6)
        loaded, more = warnings_of(load_checkpoint, str(path))
        assert_same(loaded, (every_kind(), local))
        assert draws() == expected
        said = ["`local=`" in text and "folder of 1" in text for text in said + more]
        assert said == [True] * 3 * (rank == 0 and omnidist.world_size() > 1)

    pool.run(run)
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "folder of 0", "[c].pt"]


def test_one_path_spelt_in_two_ways_gives_no_warning(pair, tmp_path):
    def run():
        path = f"{tmp_path}/./c.pt" if get_rank() else tmp_path / "c.pt"
        return warnings_of(save_checkpoint, path, 1)[1], warnings_of(load_checkpoint, path)

    assert pair.run(run) == [([], ((1, None), []))] * 2


def test_a_file_of_format_version_1_still_loads(pair):
    def run():
        assert_same(load_checkpoint(VERSION_1), (every_kind(), {"rank": get_rank()}))
        return random.random(), np.random.random_sample(), torch.initial_seed()

    # Each rank had seeded its three generators with 100 + its rank.
    assert pair.run(run) == [
        (random.Random(seed).random(), np.random.RandomState(seed).random_sample(), seed)
        for seed in (100, 101)
    ]


def test_real_training_state_comes_back_and_plain_torch_reads_the_weights(tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8])
    network(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    kinds = np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64
    shared = {
        "states": [each.state_dict() for each in (network, optimizer, schedule)],
        "generators": [kind(1).state for kind in kinds],
        "sparse": torch.eye(3).to_sparse(),
        "view": torch.zeros(1_000_000)[5:7],
    }
    save_checkpoint(tmp_path / "c.pt", shared)
    assert_same(load_checkpoint(tmp_path / "c.pt"), (shared, None))
    assert (tmp_path / "c.pt").stat().st_size < 100_000
    network.load_state_dict(torch.load(tmp_path / "c.pt", weights_only=True)["shared"]["states"][0])


def test_another_world_size_gets_shared_fresh_streams_and_a_warning(pools, tmp_path):
    def save():
        seed_all(0)
        save_checkpoint(tmp_path / "c.pt", every_kind(), "mine")
        return draws()

    def load():
        seed_all(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same(load_checkpoint(tmp_path / "c.pt"), (every_kind(), None))
        said = [f"size 2, and is loaded at {omnidist.world_size()}" in str(w) for w in caught]
        assert said == ([True] if get_rank() == 0 else [])
        return draws()

    before = pools(2, "shm").run(save)
    after = pools(3, "gloo").run(load)
    assert after == pools(3, "shm").run(load)
    numbers = [number for each in [*before, *after, load()] for number in each]
    assert len(set(numbers)) == len(numbers)


def test_views_of_one_storage_come_back_whatever_their_dtypes(tmp_path):
    floats, array, pairs = torch.arange(4.0), np.arange(4), torch.tensor([1 + 2j])
    views = [floats, floats.view(torch.int32), floats.view(torch.cfloat), floats.view(2, 2)]
    views += [torch.from_numpy(array), torch.from_numpy(array.view(np.float64))]
    views += [pairs, torch.view_as_real(pairs), pairs.conj(), floats[4:], floats[1].expand(9)]
    sparse = torch.eye(2).to_sparse()
    views += [sparse, sparse.values().view(torch.int32)]
    save_checkpoint(tmp_path / "c.pt", views, local=views)
    shared, local = load_checkpoint(tmp_path / "c.pt")
    assert_same([shared, local], [views, views])
    assert shared[0].data_ptr() == shared[3].data_ptr()  # Tied weights stay tied.


def test_what_would_not_load_is_refused_when_saving(tmp_path):
    loop = []
    loop.append(loop)
    save_checkpoint(tmp_path / "c.pt", "earlier")
    for value, text in [
        (torch.nn.Linear(1, 1), "state_dict"),
        (np.random.Generator(type("Own", (np.random.PCG64,), {})()), "bit_generator.state"),
        (np.array([None]), "objects"),
        (np.ma.array([1]), "MaskedArray"),
        (type("OwnPath", (type(tmp_path),), {})(), "OwnPath"),
        (collections.namedtuple("Point", "x")(1), "Point"),
        (collections.defaultdict(lambda: 0), "defaultdict"),
        (torch.ones(1, device="meta"), "would not load"),
        (with_storage_of(0, torch.ones(3)), "freed"),
        (with_storage_of(0, torch.nn.Parameter(torch.ones(3))), "freed"),
        (with_storage_of(20, torch.ones(6)[1::2]), "shrunk"),
        (np.ones(2, ml_dtypes.bfloat16), "bfloat16"),
        (np.ones(2, ml_dtypes.float8_e5m2), "float8_e5m2"),
        (np.ones(2, [("value", ml_dtypes.bfloat16)]), "bfloat16"),
        (ml_dtypes.bfloat16(1), "bfloat16"),
        (np.ones(2, "i4, f4")[["f1", "f0"]], "dtype"),
        ({print: 1}, "a key of"),
        (loop, "contains itself"),
    ]:
        kind, message = error_of(save_checkpoint, tmp_path / "c.pt", {"a": (0, {"b": value})})
        assert kind is (ValueError if value is loop else TypeError)
        assert "shared['a'][1]['b']" in message and text in message
    assert error_of(save_checkpoint, {"a": 1}, "c.pt")[0] is TypeError
    assert error_of(save_checkpoint, f"{tmp_path}/runs/", 1)[0] is ValueError
    assert load_checkpoint(tmp_path / "c.pt") == ("earlier", None)


def test_one_ranks_bad_value_raises_on_all(several, tmp_path):
    def run():
        local = {"env": object() if get_rank() == 1 else None}
        return error_of(save_checkpoint, tmp_path / "c.pt", 1, local)

    kind, message = the_same(several.run(run))
    assert kind is TypeError and "on rank 1, local['env']" in message
    assert os.listdir(tmp_path) == []


@contextlib.contextmanager
def files_of_at_most(length):
    """A write fails as it does on a full disk: partway, and for root too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (length, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_raises_on_all_and_keeps_the_earlier_file(pool, tmp_path):
    path = tmp_path / "c.pt"
    os.mkfifo(tmp_path / "pipe")

    def run():
        save_checkpoint(path, torch.zeros(500_000))
        errors = []
        for room in (1_000_000, path.stat().st_size - 1):
            with files_of_at_most(room):
                errors.append(error_of(save_checkpoint, path, torch.ones(500_000)))
        for target in (path / "c.pt", tmp_path, tmp_path / "pipe"):
            errors.append(error_of(save_checkpoint, target, 1))
        assert not load_checkpoint(path)[0].any()
        return errors

    causes = ["File too large", "File too large", "Not a directory", "a folder", "not a regular"]
    for (kind, message), cause in zip(the_same(pool.run(run)), causes, strict=True):
        assert kind is OmnidistError and cause in message and str(tmp_path) in message
    assert sorted(os.listdir(tmp_path)) == ["c.pt", "pipe"]


def test_a_file_that_cannot_be_used_raises_on_all(pool, tmp_path):
    save_checkpoint(tmp_path / "good", torch.ones(100_000))
    good = (tmp_path / "good").read_bytes()
    middle = len(good) // 2
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("step,return\n")
    (tmp_path / "half").write_bytes(good[:middle])
    (tmp_path / "nearly").write_bytes(good[:-1])
    (tmp_path / "flipped").write_bytes(good[:middle] + b"\x55" + good[middle + 1 :])
    (tmp_path / "link").symlink_to("unmounted/c.pt")
    (tmp_path / "scratch").symlink_to("unmounted")
    at = good.rindex(b"archive/data/0") - 8  # the member's attributes, in the zip's directory
    (tmp_path / "marked").write_bytes(good[:at] + bytes([good[at] ^ 0x10]) + good[at + 1 :])
    content = torch.load(tmp_path / "good", weights_only=True)
    torch.save(content | {"version": 4}, tmp_path / "newer")
    torch.save(content | {"shared": Boom(str(tmp_path / "boom"))}, tmp_path / "code")
    torch.save({"weight": torch.ones(1)}, tmp_path / "foreign")
    causes = dict.fromkeys(["empty", "text", "half", "nearly", "flipped"], "truncated or damaged")
    causes |= dict.fromkeys(["foreign", "code"], "not written by save_checkpoint")
    causes |= {"newer": "version 4", "link": "does not exist", ".": "a folder"}
    causes |= {"good/c.pt": "Not a directory", "marked": "marked as a folder"}
    causes |= dict.fromkeys(["scratch/c.pt", "scratch/run/c.pt"], "scratch is a link to unmounted")

    errors = pool.run(lambda: [error_of(load_checkpoint, tmp_path / name) for name in causes])
    for (kind, message), (name, cause) in zip(the_same(errors), causes.items(), strict=True):
        assert kind is OmnidistError and cause in message and str(tmp_path / name) in message
    assert not (tmp_path / "boom").exists()


def test_a_link_stays_a_link_and_a_private_file_stays_private(tmp_path):
    (tmp_path / "latest").symlink_to("c" * 255)
    save_checkpoint(tmp_path / "latest", 1)
    (tmp_path / "latest").chmod(0o600)
    save_checkpoint(tmp_path / "latest", 2)
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "latest").stat().st_mode & 0o777 == 0o600
    assert load_checkpoint(tmp_path / ("c" * 255)) == (2, None)


def test_a_path_means_the_same_to_a_load_as_to_a_save(tmp_path):
    (tmp_path / "here").symlink_to(".")
    assert load_checkpoint(tmp_path / "here" / "new" / "c.pt") is None
    save_checkpoint(tmp_path / "missing" / ".." / "c.pt", 1)
    assert load_checkpoint(tmp_path / "missing" / ".." / "c.pt") == (1, None)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older releases lack these settings")
def test_torchs_own_settings_change_nothing(tmp_path):
    from torch.utils.serialization import config

    path = tmp_path / "c.pt"
    with config.patch({"save.compute_crc32": False, "load.mmap": True}):
        save_checkpoint(path, every_kind())
        assert not torch.serialization.get_crc32_options()
        # The first release wrote such files, with no checksums.
        torch.save(torch.load(path, weights_only=True, mmap=False), tmp_path / "unchecked.pt")
        assert_same(load_checkpoint(tmp_path / "unchecked.pt")[0], every_kind())
    with torch.serialization.skip_data():
        assert error_of(save_checkpoint, path, torch.ones(3))[0] is OmnidistError
    assert_same(load_checkpoint(path)[0], every_kind())
    path.write_bytes(path.read_bytes().replace(b"milestones", b"millstones"))
    assert "damaged" in error_of(load_checkpoint, path)[1]


def test_cudas_state_is_restored_though_a_seed_waits_for_cuda_to_start(tmp_path, monkeypatch):
    """torch's own queue of calls, with a CPU generator in the place of the GPU's."""
    generator = torch.Generator()
    for name, value in {
        "default_generators": (generator,),
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "_cudart": object(),
        "_initialized": True,
        "_queued_calls": [],
        "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.cuda.random, name, value, raising=False)
    for name in ("_cuda_init", "_cuda_getDeviceCount"):
        monkeypatch.setattr(torch._C, name, lambda: 1, raising=False)
    seed_all(1)
    torch.rand(5, generator=generator)
    save_checkpoint(tmp_path / "c.pt", None)
    expected = torch.rand(5, generator=generator)

    torch.cuda._initialized = False
    seed_all(1)
    load_checkpoint(tmp_path / "c.pt")
    torch.cuda.init()
    assert torch.equal(torch.rand(5, generator=generator), expected)


def test_the_writer_is_killed_100_times(jobs):
    script = """
        import itertools, random
        torch.set_num_threads(1)
        def save(number):
            save_checkpoint("run/c.pt", torch.full((500_000,), number), local=number)
        save(0)
        number = drafts = kills = 0
        while kills < 100 or not drafts:
            reader, writer = os.pipe()
            if not (child := os.fork()):
                for number in itertools.count(number + 1):
                    os.write(writer, b".")
                    save(number)
            os.close(writer)
            begun = os.read(reader, 1)
            time.sleep(random.SystemRandom().uniform(0, 0.03))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            with open(reader, "rb") as pipe:
                begun = number + len(begun + pipe.read())
            shared, number = load_checkpoint("run/c.pt")
            assert number in (begun - 1, begun) and (shared == number).all()
            assert len(os.listdir("run")) <= 2
            drafts += len(os.listdir("run")) - 1
            kills += 1
        save(0)
        report(os.listdir("run"))
    """
    assert jobs.run(script).succeeded() == [["c.pt"]]


TRAINING = """
    import random
    import gymnasium as gym
    import numpy as np
    if fork(2, max_restarts=int(sys.argv[1] == "resume")):
        sys.exit()

    def train(path, after_epoch):
        env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
        observation, _ = env.reset(seed=seed_all(3))
        policy = torch.nn.Linear(4, 2)
        sync_params(policy)
        optimizer = torch.optim.Adam(policy.parameters(), 0.01)
        first = 0
        if saved := load_checkpoint(path):
            shared, (observation, cart, generator) = saved
            env.unwrapped.state, env.unwrapped.np_random.bit_generator.state = cart, generator
            policy.load_state_dict(shared["policy"])
            optimizer.load_state_dict(shared["optimizer"])
            sync_normalizers(env, shared["normalizers"])
            first = shared["epoch"] + 1
            report(["resumed", first])
        for epoch in range(first, 8):
            loss = 0
            for _ in range(30):
                choice = torch.distributions.Categorical(logits=policy(torch.tensor(observation)))
                action = choice.sample()
                loss += choice.log_prob(action) * random.gauss(0, 1) * np.random.normal()
                observation, _, fell, _, _ = env.step(action.item())
                if fell:
                    observation, _ = env.reset()
            optimizer.zero_grad()
            loss.backward()
            avg_grads(policy)
            optimizer.step()
            shared = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
            shared |= {"normalizers": sync_normalizers(env), "epoch": epoch}
            cart = env.unwrapped
            local = observation, cart.state, cart.np_random.bit_generator.state
            save_checkpoint(path, shared, local)
            after_epoch(epoch)
            if should_stop():
                return
        report([p.detach().numpy().tobytes().hex() for p in policy.parameters()])

    def await_sigterm(epoch):
        if epoch == 2:
            report("waiting")
            while not should_stop():
                time.sleep(0.01)

    def fail_once(epoch):
        if epoch == 5 and get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("the simulator crashed")

    if sys.argv[1] == "stop":
        train("uninterrupted.pt", lambda epoch: None)
        train("run/c.pt", await_sigterm)
    else:
        train("run/c.pt", fail_once)
"""


def test_a_run_that_is_stopped_resumed_and_restarted_equals_an_uninterrupted_one(jobs):
    running = jobs.start_script(TRAINING, "stop")
    parameters, *others = running.wait_for_reports(4)
    assert others == ["waiting", parameters, "waiting"]
    running.process.send_signal(signal.SIGTERM)
    assert len(running.finish().succeeded()) == 4

    result = jobs.start([sys.executable, "train.py", "resume"]).finish()
    assert result.status == 0 and "the simulator crashed" in result.stderr, result
    assert result.reports == [["resumed", 3], ["resumed", 6], parameters] * 2
    assert os.listdir(jobs.folder / "run") == ["c.pt"]


def test_a_record_of_many_fields_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    record = np.ones(2, [(f"a_long_field_name_{index}", "f4") for index in range(500)])
    save_checkpoint("~/c.pt", record)
    assert np.array_equal(load_checkpoint(tmp_path / "c.pt")[0], record)


def test_a_second_sigterm_ends_a_lone_process(jobs):
    result = jobs.run(
        """
        should_stop()
        signal.raise_signal(signal.SIGTERM)
        report(should_stop())
        time.sleep(1.1)
        signal.raise_signal(signal.SIGTERM)
        """
    )
    assert (result.status, result.reports) == (-signal.SIGTERM, [True])
