"""Marks and pools for tests that need a GPU. `make hardware` runs the files that import this."""

import pytest
import torch

from omnidist.testing import RankPool


def on_gpus(*values, count=1):
    """Return a test parameter marked `cuda`, which is skipped with fewer than `count` GPUs."""
    skip = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")
    return pytest.param(*values, marks=[pytest.mark.cuda, skip])


def pool_on_one_gpu(size=2, **env):
    first = str(torch.cuda._parse_visible_devices()[0])
    return RankPool(size, device="cuda", env={"CUDA_VISIBLE_DEVICES": first, **env})


@pytest.fixture(params=["cpu", on_gpus("cuda")])
def device(request):
    """Run a test on the CPU and on a GPU. The CPU case checks the test where there is no GPU."""
    return request.param


@pytest.fixture(scope="module")
def gpu_pair():
    with pool_on_one_gpu() as pool:
        yield pool


@pytest.fixture
def two(device, pools, request):
    """Two ranks on `device`. They share one GPU."""
    return pools(2, "shm") if device == "cpu" else request.getfixturevalue("gpu_pair")
