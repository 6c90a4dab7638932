"""Steps Gymnasium environments in worker processes. Importing this package needs Gymnasium 1.1.

    caller                                          each worker
    ParallelVectorEnv (gym_env.py)                  GymBatch (gym_batch.py)
    Engine (engine.py): commands, restarts          Batch (batch.py): runs commands on its envs
    Workers (workers.py): processes, waiting        worker_main.py: signals, the request loop
          |------ requests and replies (channel.py, codec.py) ------|
          |------ actions and results in shared arrays (arrays.py) -|

`context.py` carries the factories to a worker. `standalone.py` lets a worker load SB3's `Monitor`
without torch. `restarts.py` counts failures, and `idle_threads.py` pauses torch's threads.
SB3's `ParallelVecEnv` puts its own first row, from `compat/`, on the same engine.
"""

import gymnasium

if not hasattr(gymnasium.vector, "AutoresetMode"):
    raise ImportError(
        "omnidist's vector environments need Gymnasium 1.1 or later, but this is "
        f"{gymnasium.__version__}"
    )

from omnidist.vector.gym_env import ParallelVectorEnv

__all__ = ["ParallelVectorEnv"]

ParallelVectorEnv.__module__ = __name__
