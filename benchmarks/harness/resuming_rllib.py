"""RLlib's PPO with fault tolerance and checkpoints, for failures.py to run in a loop.

    python -m harness.resuming_rllib CHECKPOINT SEED

failures.py runs it in an environment of its own, and in a network namespace with only loopback.
"""

import os
import shutil
import sys
import time
from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.registry import register_env

from harness import flaky_env


def configure(seed: int) -> PPOConfig:
    """Return the settings of the other contenders, with the quickest recovery that RLlib has."""
    return (
        PPOConfig()
        .environment("flaky", disable_env_checking=True)
        .env_runners(num_env_runners=2, num_envs_per_env_runner=2, num_cpus_per_env_runner=0)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .training(
            lr=2.5e-4,
            train_batch_size_per_learner=512,
            minibatch_size=128,
            num_epochs=4,
            lambda_=0.95,
            clip_param=0.2,
            entropy_coeff=0.01,
            vf_loss_coeff=0.5,
            vf_clip_param=float("inf"),
            use_kl_loss=False,
        )
        .fault_tolerance(
            restart_failed_env_runners=True,
            restart_failed_sub_environments=True,
            delay_between_env_runner_restarts_s=0,
            # Go on with the healthy runner while the other one starts, and do not wait for it.
            env_runner_health_probe_timeout_s=0.01,
        )
        .debugging(seed=seed, log_sys_usage=False)
    )


def main() -> None:
    folder, seed = Path(sys.argv[1]).absolute(), int(sys.argv[2])
    os.environ[flaky_env.TRAINER_VARIABLE] = str(os.getpid())
    torch.distributions.Distribution.set_default_validate_args(False)
    ray.init(include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    register_env("flaky", flaky_env.make_watched)
    algorithm = configure(seed).build_algo()
    if saved := sorted(folder.glob("update-*")):
        algorithm.restore_from_path(saved[-1])
    next_save = 0.0
    while True:
        result = algorithm.train()
        if not result.get("env_runners", {}).get("num_env_steps_sampled"):
            continue  # Both runners have failed, so it has made no update.
        steps = int(result["env_runners"]["num_env_steps_sampled_lifetime"])
        print(steps, time.monotonic(), sep=",", flush=True)
        if (start := time.monotonic()) >= next_save:
            algorithm.save_to_path(folder / "partial")
            (folder / "partial").rename(folder / f"update-{algorithm.iteration:09}")
            for old in sorted(folder.glob("update-*"))[:-1]:
                shutil.rmtree(old)
            next_save = start + 65 * (time.monotonic() - start)


if __name__ == "__main__":
    main()
