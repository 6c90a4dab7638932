"""Who am I: this process, its placement in the job, and its groups."""

from omnidist.world.identity import (
    get_device,
    get_rank,
    is_master,
    local_rank,
    local_world_size,
    node_rank,
    world_size,
)
from omnidist.world.lifecycle import init, setup_distributed, shutdown

# Released pickles of these functions name this module.
__all__ = [
    "get_device",
    "get_rank",
    "init",
    "is_master",
    "local_rank",
    "local_world_size",
    "node_rank",
    "setup_distributed",
    "shutdown",
    "world_size",
]
