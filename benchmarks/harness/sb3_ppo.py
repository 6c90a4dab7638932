"""Stable-Baselines3's PPO for time_to_result.py, with the flags and the CSV of examples/ppo.py.

Sizes are totals over all ranks. Without `--parallel` or `--workers` it is stock SB3, and does not
import omnidist. An Atari game gets SB3's usual wrappers, and its CNN.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize


class Progress(BaseCallback):
    """Writes a row after each update, and stops at the target."""

    def __init__(self, file: IO[str] | None, ranks: int, target: float):
        super().__init__()
        self._file, self._ranks, self._target, self._goes_on = file, ranks, target, True
        self._write("steps,return_100")

    def _on_rollout_start(self) -> None:
        returns = [episode["r"] for episode in self.model.ep_info_buffer or ()]
        if steps := self.model.num_timesteps * self._ranks:
            self._write(f"{steps},{fmean(returns) if returns else 'nan'}")
        self._goes_on = len(returns) < 100 or fmean(returns) < self._target

    def _on_step(self) -> bool:
        return self._goes_on

    def _write(self, line: str) -> None:
        if self._file:
            print(line, file=self._file, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in "seed steps num-envs batch minibatches epochs".split():  # noqa: SIM905
        parser.add_argument(f"--{flag}", type=int, required=True)
    for flag in "target-return lr gae-lambda entropy-bonus max-kl".split():  # noqa: SIM905
        parser.add_argument(f"--{flag}", type=float, required=True)
    parser.add_argument("--env", required=True)
    parser.add_argument("--csv", type=Path, required=True)
    parser.add_argument("--normalize", action=argparse.BooleanOptionalAction, required=True)
    parser.add_argument("--parallel", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--async-envs", action="store_true")
    args = parser.parse_args()
    ranks, rank = args.parallel, 0
    if args.num_envs % ranks or args.batch % (args.minibatches * ranks):
        parser.error("--parallel must divide --num-envs, and the size of a minibatch")
    if ranks > 1:
        import omnidist
        from omnidist.compat.sb3 import distribute

        if omnidist.fork(ranks):
            sys.exit()
        rank = omnidist.get_rank()

    # Speed-ups that an expert would use with or without omnidist: no validation of distributions'
    # arguments, fused Adam, and workers started by `os.fork`, which need not import torch again.
    torch.distributions.Distribution.set_default_validate_args(False)
    vector: dict[str, Any] = {}
    if args.async_envs:
        vector = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    elif args.workers:
        from omnidist.compat.sb3 import ParallelVecEnv

        vector = {"vec_env_cls": ParallelVecEnv, "vec_env_kwargs": {"workers": args.workers}}
    if is_atari := "NoFrameskip" in args.env:
        env: VecEnv = VecFrameStack(make_atari_env(args.env, args.num_envs // ranks, **vector), 4)
    else:
        env = make_vec_env(args.env, args.num_envs // ranks, **vector)
    model = PPO(
        "CnnPolicy" if is_atari else "MlpPolicy",
        VecNormalize(env) if args.normalize else env,
        learning_rate=lambda share_left: args.lr * share_left,
        n_steps=args.batch // args.num_envs,
        batch_size=args.batch // args.minibatches // ranks,
        n_epochs=args.epochs,
        gae_lambda=args.gae_lambda,
        ent_coef=args.entropy_bonus,
        target_kl=args.max_kl if args.max_kl < float("inf") else None,
        policy_kwargs={"optimizer_kwargs": {"fused": True, "eps": 1e-5}},
        seed=args.seed,
        device="cpu",
    )
    if ranks > 1:
        distribute(model)
    file = None if rank else args.csv.open("w")
    model.learn(args.steps // ranks, Progress(file, ranks, args.target_return))
    env.close()


if __name__ == "__main__":
    main()
