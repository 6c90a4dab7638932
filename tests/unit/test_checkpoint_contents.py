"""What a checkpoint of one process holds, what it refuses, and where its file goes."""

import collections

import ml_dtypes
import numpy as np
import pytest
import torch

from omnidist import OmnidistError, load_checkpoint, save_checkpoint, seed_all
from support.checkpoints import (
    assert_same,
    error_of,
    every_kind,
    with_storage_of,
)


def test_real_training_state_comes_back_and_torch_load_reads_the_parameters(tmp_path):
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
    """This uses torch's real queue of deferred CUDA calls, with a CPU generator for the GPU's."""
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


def test_a_record_of_many_fields_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    record = np.ones(2, [(f"a_long_field_name_{index}", "f4") for index in range(500)])
    save_checkpoint("~/c.pt", record)
    assert np.array_equal(load_checkpoint(tmp_path / "c.pt")[0], record)
