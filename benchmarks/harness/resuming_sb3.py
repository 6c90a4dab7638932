"""Stable-Baselines3's PPO on `SubprocVecEnv`, with checkpoints, for failures.py to run in a loop.

    python -m harness.resuming_sb3 CHECKPOINT SEED

It does not import omnidist. It has the speed-ups of sb3_ppo.py, and spends 1.5% of its time saving.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from harness import flaky_env


def main() -> None:
    path, seed = Path(sys.argv[1]).with_suffix(".zip"), int(sys.argv[2])
    os.environ[flaky_env.TRAINER_VARIABLE] = str(os.getpid())
    torch.distributions.Distribution.set_default_validate_args(False)
    options = {"start_method": "fork"}
    env = make_vec_env(flaky_env.make_watched, 4, vec_env_cls=SubprocVecEnv, vec_env_kwargs=options)
    if path.exists():
        model = PPO.load(path, env, device="cpu")
        model.set_random_seed(seed + model.num_timesteps)
    else:
        model = PPO(
            "MlpPolicy",
            env,
            learning_rate=2.5e-4,
            n_steps=128,
            batch_size=128,
            n_epochs=4,
            ent_coef=0.01,
            policy_kwargs={"optimizer_kwargs": {"fused": True, "eps": 1e-5}},
            seed=seed,
            device="cpu",
        )
    next_save = 0.0
    while True:
        # Forked workers hold each other's pipes open, so a death would otherwise look like a hang.
        signal.signal(signal.SIGCHLD, lambda *_: os._exit(1))
        model.learn(512, reset_num_timesteps=False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # `save` runs a command.
        print(model.num_timesteps, time.monotonic(), sep=",", flush=True)
        if (start := time.monotonic()) >= next_save:
            model.save(partial := path.with_stem("partial"))
            partial.replace(path)
            next_save = start + 65 * (time.monotonic() - start)


if __name__ == "__main__":
    main()
