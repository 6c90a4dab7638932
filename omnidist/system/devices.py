"""Chooses each rank's device, and decides whether the ranks can use NCCL.

A device is kept as its name, such as "cuda:1", so that a process that uses none needs no torch.
"""

import re
import subprocess
import sys
from collections.abc import Sequence

from omnidist.system.lazy import is_torch_imported, torch


def check_device(device: object) -> str:
    """Return the name of a user's `device` argument, and refuse one that this machine lacks.

    Only torch knows the hardware, so a parent that has not imported it leaves that to its ranks.
    """
    if not (isinstance(device, str) or (is_torch_imported() and isinstance(device, torch.device))):
        raise TypeError(f"device must be a string or a torch.device, not {device!r}")
    if not re.fullmatch(r"(cpu|cuda|mps)(:(0|[1-9][0-9]{0,8}))?", name := str(device)):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'mps', not {device!r}")
    if is_gpu(name) and is_torch_imported():
        count_gpus(name)
    if name.startswith("mps") and is_torch_imported() and not torch.backends.mps.is_available():
        raise ValueError(f"device={device!r}, but torch has no MPS here; use device='cpu'")
    return name if is_gpu(name) else name.partition(":")[0]


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def count_gpus(first: str) -> int:
    """Count the visible GPUs from this one on, and raise `ValueError` if there is none."""
    if is_torch_imported():
        gpus = torch.cuda.device_count()
    else:  # Ask another process, or the parent would hold torch's memory for the whole job.
        program = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        gpus = int(subprocess.check_output(program).split()[-1])
    if gpus <= _index_of(first):
        raise ValueError(f"device={first!r}, but torch sees {gpus} GPUs here; use device='cpu'")
    return gpus - _index_of(first)


def use_device(wanted: str, local_rank: int | None) -> str:
    """Return this rank's device. A GPU is chosen by local rank, and is made the current one."""
    if not is_gpu(wanted):
        return wanted
    device = f"cuda:{_index_of(wanted) + (local_rank or 0) % count_gpus(wanted)}"
    torch.cuda.set_device(device)
    return device


def gpu_identity(device: str, host: str) -> str | None:
    """Return a name for the GPU that does not depend on how CUDA_VISIBLE_DEVICES numbers it."""
    if not is_gpu(device):
        return None
    return f"{host} {getattr(torch.cuda.get_device_properties(device), 'uuid', device)}"


def can_use_nccl(gpus: Sequence[str | None]) -> bool:
    """Return whether ranks with these GPU identities can use NCCL, which needs a GPU for each."""
    has_own_gpus = None not in gpus and len(set(gpus)) == len(gpus)
    return has_own_gpus and torch.distributed.is_nccl_available()


def _index_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)
