"""Wraps one SB3 model's methods, so that SB3's own loops train it on all ranks."""

import contextlib
import functools
import os
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch.nn import Module
from torch.optim import Optimizer

from omnidist.calls.call import Call
from omnidist.compat.sb3.callbacks import RankZeroCallbacks
from omnidist.compat.sb3.envs import normalizers
from omnidist.compat.sb3.monitors import separate_monitors
from omnidist.compat.sb3.networks import learned_state
from omnidist.compat.sb3.patches import Method, patch
from omnidist.compat.sb3.pooled_values import SharedLimit, with_pooled_advantages
from omnidist.compat.sb3.pooling import Episodes, Statistics, WrapperStatistics
from omnidist.compat.sb3.replay_files import load_own_buffer, save_buffer
from omnidist.compat.sb3.saving import is_file_name, save_atomically
from omnidist.compat.sb3.settings import check_gpus, check_learned_state, check_model, require_equal
from omnidist.errors import MismatchError, OmnidistError
from omnidist.ops.replicate import Replica, replicate
from omnidist.ops.state import avg_params, sync_optimizer, sync_params
from omnidist.ops.values import broadcast_object, gather_objects
from omnidist.rl.seeding import seed_all
from omnidist.runtime.group import get_group

_COUNTERS = (
    "num_timesteps",
    "exploration_rate",
    "_current_progress_remaining",
    "_episode_num",
    "_n_calls",
    "_n_updates",
)


class Trainer:
    """Holds the wrappers of one model's methods. A wrapper's first argument is the original."""

    def __init__(self, model: Any):
        """Check the model, and make it equal on all ranks. Collective."""
        self._model, self._group, self._episodes = model, get_group(), Episodes(model)
        self._prepare("distribute")
        check_gpus(model)
        self._run_id: str = broadcast_object(os.urandom(8).hex())  # labels the saved replay buffers
        # The remaining attributes belong to the `learn` in progress.
        self._learn_stack: contextlib.ExitStack | None = None
        self._replica: Replica | None = None
        self._with_buffers: list[Module] = []
        self._is_checked = False
        self._all_continue: bool | None = None  # after this rollout; None until `_pool` has run
        self._mismatch: MismatchError | None = None  # raised by a collective in this rollout

    def install(self) -> None:
        """Put the wrappers on the model, in place of an earlier `distribute`'s. Collective."""
        model = self._model
        load_own_buffer(model, self._group.rank)
        if earlier := vars(model).get("_omnidist_trainer"):
            earlier._uninstall()
        elif self._group.rank:
            self._seed_own_streams(model.seed)
            model._last_obs = None  # A loaded model's episodes would be the same on all ranks.
        wrappers: dict[str, Method] = {
            "learn": self._run_in_sync,
            "_init_callback": self._init_callback,
            "collect_rollouts": functools.partial(self._run_replicated, self._collect_rollouts),
            "_update_info_buffer": self._episodes.record,
            "train": functools.partial(self._run_replicated, self._train),
            "set_env": self._set_env,
            "set_random_seed": self._set_random_seed,
            "save": save_atomically,
            "save_replay_buffer": self._save_replay_buffer,
            "load_replay_buffer": self._load_replay_buffer,
            "_excluded_save_params": lambda excluded: [*excluded(), *added],
        }
        wrappers = {name: wrapper for name, wrapper in wrappers.items() if hasattr(model, name)}
        added = ["_omnidist_trainer", *wrappers, "__getstate__"]
        self._uninstall = patch(model, wrappers, _omnidist_trainer=self)
        self._installed = {name: getattr(model, name) for name in wrappers}

    def _prepare(self, name: str) -> None:
        """Check the ranks' models and make them equal, as the call `name` starts. Collective."""
        model = self._model
        check_model(name, model)
        self._statistics = Statistics(model)
        self._wrapper_statistics = WrapperStatistics(name, model)
        self._callbacks = RankZeroCallbacks(model, self._paused)
        self._copy_from_rank_0()
        for wrapper in normalizers(model.env):
            if "save" not in vars(wrapper):
                patch(wrapper, {"save": _save_statistics})

    def _run_in_sync(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Run `learn`, or a part that the script calls itself. All ranks start and end equal."""
        if self._learn_stack:
            return method(*args, **kwargs)
        model = self._model
        with self._group, contextlib.ExitStack() as stack:
            self._prepare("learn")
            if self._group.rank:
                model.set_logger(Logger(None, []))
            self._learn_stack, self._is_checked = stack, False
            stack.callback(self._finish)
            outcome = method(*args, **kwargs)
            self._share_effects()
            check_learned_state(model, "learn")
            return outcome

    def _run_replicated(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Run `method` with the model under `replicate`.

        The replica is created only here, because `learn`'s set-up may add networks. It is removed
        when `learn` ends, so that outside `learn` a single rank may call `backward()`.
        """
        if not self._learn_stack:
            return self._run_in_sync(self._run_replicated, method, *args, **kwargs)
        if not self._replica:
            state = learned_state(self._model)
            self._with_buffers = [m for m in state if isinstance(m, Module) and list(m.buffers())]
            self._replica = replicate(state)
        return method(*args, **kwargs)

    def _finish(self) -> None:
        if self._replica:
            self._replica.remove()
        self._replica = self._learn_stack = None

    def _paused(self) -> contextlib.AbstractContextManager[None]:
        return self._replica.paused() if self._replica else contextlib.nullcontext()

    def _init_callback(self, init: Method, callback: Any, progress_bar: bool = False) -> Any:
        """Set up the callbacks. SB3 calls it last in `_setup_learn`, when the logger exists."""
        model, stack = self._model, self._learn_stack
        if not stack:
            return init(callback, progress_bar)
        with Call("learn") as call:
            steps = model._total_timesteps - model.num_timesteps
            require_equal(call, {"total_timesteps": steps, "num_timesteps": model.num_timesteps})
        model.logger.dir = broadcast_object(model.logger.dir)
        self._callbacks.confine(callback, stack)
        if self._group.size > 1:
            separate_monitors([model.env, *(each.eval_env for each in self._callbacks.evaluations)])
        root = self._call_callbacks(init, callback, progress_bar and self._group.rank == 0)
        events: dict[str, Method] = {
            "on_training_start": self._on_training_start,
            "on_rollout_start": self._call_callbacks,
            "on_step": self._on_step,
            "on_rollout_end": self._on_rollout_end,
        }
        stack.callback(patch(root, events))
        return root

    def _call_callbacks(self, event: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Pass an event to the callbacks. Raise if `train` or `collect_rollouts` was replaced."""
        outcome = self._statistics.run_uncounted(event, *args, **kwargs)
        for name in ("train", "collect_rollouts") if self._group.size > 1 else ():
            if vars(self._model).get(name) is not self._installed[name]:
                raise OmnidistError(
                    f"model.{name} was replaced after distribute(), by a callback or by the "
                    "script, so the ranks would not train one model. Override it in a subclass, "
                    "or replace it before distribute()."
                )
        return outcome

    def _on_training_start(self, event: Method, /, *args: Any, **kwargs: Any) -> None:
        self._call_callbacks(event, *args, **kwargs)
        self._share_effects()

    def _share_effects(self) -> None:
        self._callbacks.apply(broadcast_object(self._callbacks.take_effects(with_history=True)))

    def _on_step(self, event: Method) -> Any:
        try:
            return self._statistics.run_uncounted(event)
        except MismatchError as error:
            # A callback here may have called a collective while a rank that stopped early was in
            # `_pool`, so stop too. If no rank has stopped, `_pool` raises this error after all.
            self._mismatch = error
            return False

    def _collect_rollouts(self, collect: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._all_continue = self._mismatch = None
        outcome = collect(*args, **kwargs)  # a bool, or for off-policy models a named tuple
        if self._all_continue is None:
            self._pool(bool(getattr(outcome, "continue_training", outcome)))
        if self._all_continue:
            return outcome
        return outcome._replace(continue_training=False) if hasattr(outcome, "_replace") else False

    def _on_rollout_end(self, event: Method) -> None:
        """Merge the rollout's results, and then pass the event on unless any rank stops."""
        # A rank that stops skips this event. All must then skip it, as it may call a collective.
        self._pool(continues=True)
        if self._all_continue:
            self._call_callbacks(event)

    def _pool(self, continues: bool) -> None:
        """Share episodes, statistics, rank 0's callback changes, and whether any rank stops."""
        parts: list[Any] = [self._episodes, self._statistics, self._wrapper_statistics]
        pending = [part.take_pending() for part in parts]
        own = continues or bool(self._mismatch), self._callbacks.take_effects(), *pending
        try:
            ranks = gather_objects("collect_rollouts", own)
        except MismatchError as error:
            # Other ranks were in a callback's collective. They stop, and then join this second try.
            self._mismatch, ranks = error, gather_objects("collect_rollouts", own)
        continue_flags, effects, *all_pending = zip(*ranks, strict=True)
        for part, each in zip(parts, all_pending, strict=True):
            part.pool(each)
        self._all_continue = all(continue_flags)
        if self._mismatch and self._all_continue:
            raise self._mismatch
        self._callbacks.apply(effects[0])
        if not self._all_continue:
            self._copy_from_rank_0()  # The ranks stopped at different steps.

    def _train(self, train: Method, /, *args: Any, **kwargs: Any) -> Any:
        model, size = self._model, self._group.size
        if size == 1:
            return train(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if self._group.rank:
                stack.callback(patch(model, {}, verbose=0))
            if getattr(model, "normalize_advantage", False):
                pooled = functools.partial(with_pooled_advantages, size)
                stack.callback(patch(model.rollout_buffer, {"get": pooled}))
            if getattr(model, "target_kl", None) is not None:
                model.target_kl = SharedLimit(model.target_kl)
                stack.callback(self._restore_target_kl)
            outcome = train(*args, **kwargs)
        # The replica averages buffers after each step, but a stop at `target_kl` ends `train` with
        # a forward pass, which changes them again.
        if self._with_buffers:
            avg_params([buffer for module in self._with_buffers for buffer in module.buffers()])
        if not self._is_checked:
            check_learned_state(model, "train")
            self._is_checked = True
        return outcome

    def _restore_target_kl(self) -> None:
        """Make `target_kl` a float again, keeping any change that a subclass made to it."""
        if isinstance(limit := self._model.target_kl, SharedLimit):
            self._model.target_kl = float(limit)

    def _copy_from_rank_0(self) -> None:
        model, state = self._model, learned_state(self._model)
        sync_params(state)
        for item in state:
            if isinstance(item, Optimizer):
                sync_optimizer(item)
        own = {name: vars(model)[name] for name in _COUNTERS if name in vars(model)}
        vars(model).update(broadcast_object(own))

    def _save_replay_buffer(self, save: Method, path: Any, *args: Any, **kwargs: Any) -> None:
        model = self._model
        is_standard = type(model).save_replay_buffer is OffPolicyAlgorithm.save_replay_buffer
        if not (is_standard and is_file_name(path) and self._group.size > 1):
            return save_atomically(save, path, *args, **kwargs)
        self._callbacks.record("save_replay_buffer", path)
        save_buffer(save, model.replay_buffer, self._run_id, self._group.rank, path)

    def _load_replay_buffer(self, load: Method, path: Any, *args: Any, **kwargs: Any) -> None:
        load(path, *args, **kwargs)
        name = path if is_file_name(path) else None
        load_own_buffer(self._model, self._group.rank, name, *args, **kwargs)

    def _set_env(self, set_env: Method, /, *args: Any, **kwargs: Any) -> None:
        set_env(*args, **kwargs)
        if self._group.rank:
            self._model.env.seed()  # from NumPy's generator, which differs between the ranks

    def _set_random_seed(self, set_random_seed: Method, seed: int | None = None) -> None:
        set_random_seed(seed)
        if seed is not None and self._group.rank:
            self._seed_own_streams(seed)

    def _seed_own_streams(self, seed: int | None) -> None:
        """Seed a rank other than 0. Rank 0 keeps its seed, so one process matches SB3 itself."""
        with self._group:
            own = seed_all(np.random.randint(2**31 - 1) if seed is None else seed)
        self._model.action_space.seed(own)
        if self._model.env is not None:
            self._model.env.seed(own)


def _save_statistics(save: Method, save_path: Any) -> None:
    save_atomically(save, save_path)
