"""Chooses each rank's device, and decides whether the ranks can use NCCL."""

from collections.abc import Sequence

import torch


def check_device(device: object) -> torch.device:
    """Parse a user's `device` argument, and refuse one that this machine lacks."""
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a string or a torch.device, not {device!r}")
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    # torch keeps the index in a byte, and may read "cuda:256" as "cuda:0".
    if parsed is None or parsed.type not in ("cpu", "cuda", "mps") or str(parsed) != str(device):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'mps', not {device!r}")
    if parsed.type == "cuda" and not 0 <= (parsed.index or 0) < (gpus := torch.cuda.device_count()):
        raise ValueError(f"device={device!r}, but torch sees {gpus} GPUs here; use device='cpu'")
    if parsed.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError(f"device={device!r}, but torch has no MPS here; use device='cpu'")
    return parsed


def device_of_rank(wanted: torch.device, local_rank: int, gpus: int) -> torch.device:
    """Assign GPUs by local rank, from the wanted index up. With too few, ranks share GPUs."""
    if wanted.type != "cuda":
        return torch.device(wanted.type)
    first = wanted.index or 0
    return torch.device("cuda", first + local_rank % (gpus - first))


def gpu_identity(device: torch.device, host: str) -> str | None:
    """Return a name for the GPU that does not depend on how CUDA_VISIBLE_DEVICES numbers it."""
    if device.type != "cuda":
        return None
    return f"{host} {getattr(torch.cuda.get_device_properties(device), 'uuid', device.index)}"


def can_use_nccl(gpus: Sequence[str | None], nccl_built: bool) -> bool:
    """Return whether ranks with these GPU identities can use NCCL, which needs a GPU for each."""
    return nccl_built and None not in gpus and len(set(gpus)) == len(gpus)
