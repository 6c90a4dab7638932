"""Wrappers around one SB3 model's methods. SB3's own loops run between them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from omnidist.compat.sb3.callbacks import confined
from omnidist.compat.sb3.patches import replaced, wrapped
from omnidist.compat.sb3.pooling import Episodes, Statistics
from omnidist.compat.sb3.saving import save_whole
from omnidist.compat.sb3.settings import check_model, check_monitors, check_update, require_equal
from omnidist.compat.sb3.stand_ins import SharedLimit, with_pooled_advantages
from omnidist.exchange.call import Call
from omnidist.exchange.objects import open_parcel, share
from omnidist.exchange.targets import Leaf
from omnidist.ops.backward import Replica, replicate
from omnidist.ops.collectives import broadcast_object
from omnidist.ops.replicas import avg_params, sync_optimizer, sync_params
from omnidist.rl.ranks import seed_all
from omnidist.world.group import get_group

Method = Callable[..., Any]

_OWN = "_omnidist_trainer"
_COUNTERS = (
    "num_timesteps",
    "exploration_rate",
    "_current_progress_remaining",
    "_episode_num",
    "_n_calls",
    "_n_updates",
)


class Trainer:
    def __init__(self, model: Any):
        """Collective."""
        check_model("distribute", model)
        check_monitors()
        self._model, self._group = model, get_group()
        self._episodes, self._statistics = Episodes(model), Statistics(model)
        self._replica: Replica | None = None  # while it learns
        self._until_done = contextlib.ExitStack()
        self._all_go_on: bool | None = None  # after this rollout; None until the ranks have met
        self._buffers: list[Tensor] = []
        self._unchecked: list[Leaf] = []  # until the first update of a `learn`
        self._added: dict[str, Any] = {}
        self._hidden: dict[str, Any] = {}  # what the user had put under those names

    def install(self) -> None:
        """Collective."""
        model = self._model
        if earlier := vars(model).get(_OWN):
            model.__dict__ = earlier.plain_state()
        self._follow_rank_0()
        self._seed_apart(model.seed)
        if self._group.rank:
            model._last_obs = None  # A loaded model's episodes would be the same on all ranks.
        wrappers: dict[str, Method] = {
            "learn": self._together,
            "_init_callback": self._init_callback,
            "collect_rollouts": functools.partial(self._together, self._collect_rollouts),
            "_update_info_buffer": self._episodes.note,
            "train": functools.partial(self._together, self._train),
            "set_env": self._set_env,
            "set_random_seed": self._set_random_seed,
            "save": save_whole,
            "save_replay_buffer": save_whole,
            "_excluded_save_params": lambda excluded: [*excluded(), *self._added],
        }
        self._added = {
            name: wrapped(model, name, wrapper)
            for name, wrapper in wrappers.items()
            if hasattr(model, name)
        }
        self._added |= {_OWN: self, "__getstate__": self.plain_state}  # so that copies are plain
        self._hidden = {name: vars(model)[name] for name in self._added.keys() & vars(model)}
        vars(model).update(self._added)

    def plain_state(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self._model).items() if name not in self._added}
        return own | self._hidden

    def _together(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Only in here is a backward collective: elsewhere one rank may use the policy alone."""
        if self._replica:
            return method(*args, **kwargs)
        with self._group, self._until_done:
            check_model("learn", self._model)
            self._statistics = Statistics(self._model)
            state = self._follow_rank_0()
            modules = [item for item in state if isinstance(item, Module)]
            self._buffers = [buffer for module in modules for buffer in module.buffers()]
            if self._group.rank:
                self._model.set_logger(Logger(None, []))
            self._replica, self._unchecked = replicate(state), state
            try:
                return method(*args, **kwargs)
            finally:
                self._replica.remove()
                self._replica = None

    def _init_callback(self, init: Method, callback: Any, progress_bar: bool = False) -> Any:
        """SB3 calls it last in `_setup_learn`, when it has counted the steps and made a logger."""
        model = self._model
        if not self._replica:
            return init(callback, progress_bar)
        with Call("learn") as call:
            steps = model._total_timesteps - model.num_timesteps
            require_equal(call, {"total_timesteps": steps, "num_timesteps": model.num_timesteps})
        model.logger.dir = broadcast_object(model.logger.dir)
        self._until_done.enter_context(confined(callback, self._replica))
        root = init(callback, progress_bar and self._group.rank == 0)
        end = wrapped(root, "on_rollout_end", self._on_rollout_end)
        self._until_done.enter_context(replaced(root, {"on_rollout_end": end}))
        return root

    def _collect_rollouts(self, collect: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._all_go_on = None
        outcome = collect(*args, **kwargs)  # a bool, or off policy a named tuple
        if self._all_go_on is None:
            self._pool(bool(getattr(outcome, "continue_training", outcome)))
        if self._all_go_on:
            return outcome
        return outcome._replace(continue_training=False) if hasattr(outcome, "_replace") else False

    def _on_rollout_end(self, tell_callbacks: Method) -> None:
        """A rank that stops skips this event. So must all, or a collective in it would not pair."""
        self._pool(goes_on=True)
        if self._all_go_on:
            tell_callbacks()

    def _pool(self, goes_on: bool) -> None:
        with Call("collect_rollouts") as call:
            own = goes_on, self._episodes.take_news(), self._statistics.take_news()
            parcels = share(call, own, keeps_copy=True)
        wishes, episodes, statistics = zip(*map(open_parcel, parcels), strict=True)
        self._episodes.pool(episodes)
        self._statistics.pool(statistics)
        self._all_go_on = all(wishes)
        if not self._all_go_on:
            self._follow_rank_0()  # The ranks stopped at different steps.

    def _train(self, train: Method, /, *args: Any, **kwargs: Any) -> Any:
        model, size = self._model, self._group.size
        if size == 1:
            return train(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if self._group.rank:
                stack.enter_context(replaced(model, {"verbose": 0}))
            if getattr(model, "normalize_advantage", False):
                pooled = functools.partial(with_pooled_advantages, size)
                get = wrapped(model.rollout_buffer, "get", pooled)
                stack.enter_context(replaced(model.rollout_buffer, {"get": get}))
            if getattr(model, "target_kl", None) is not None:
                model.target_kl = SharedLimit(model.target_kl)
                stack.callback(self._restore_target_kl)
            outcome = train(*args, **kwargs)
        if self._buffers:  # such as BatchNorm's, which follow each rank's own data
            avg_params(self._buffers)
        if self._unchecked:
            check_update(model, self._unchecked)
            self._unchecked = []
        return outcome

    def _restore_target_kl(self) -> None:
        if isinstance(
            limit := self._model.target_kl, SharedLimit
        ):  # A subclass may have scaled it.
            self._model.target_kl = float(limit)

    def _follow_rank_0(self) -> list[Leaf]:
        """Collective. Returns the networks, the optimizers and the other tensors that it saves."""
        model = self._model
        state = list({id(item): item for item in _learned_state(model)}.values())
        sync_params(state)
        for item in state:
            if isinstance(item, Optimizer):
                sync_optimizer(item)
        own = {name: vars(model)[name] for name in _COUNTERS if name in vars(model)}
        vars(model).update(broadcast_object(own))
        return state

    def _set_env(self, set_env: Method, /, *args: Any, **kwargs: Any) -> None:
        set_env(*args, **kwargs)
        if self._group.rank:
            self._model.env.seed()  # from NumPy's generator, which differs between the ranks

    def _set_random_seed(self, set_random_seed: Method, seed: int | None = None) -> None:
        set_random_seed(seed)
        if seed is not None:
            self._seed_apart(seed)

    def _seed_apart(self, seed: int | None) -> None:
        """Rank 0 keeps its streams, so that a lone process gives what plain SB3 does."""
        if self._group.rank:
            with self._group:
                own = seed_all(np.random.randint(2**31 - 1) if seed is None else seed)
            self._model.action_space.seed(own)
            if self._model.env is not None:
                self._model.env.seed(own)


def _learned_state(model: Any) -> Iterator[Leaf]:
    """Found by looking, since a subclass need not declare what it adds."""
    yield model.policy
    for name in model._get_torch_save_params()[1]:
        if (tensor := functools.reduce(getattr, name.split("."), model)) is not None:
            yield tensor
    for item in _members(model):
        yield item
        for module in item.modules() if isinstance(item, Module) else ():
            yield from (each for each in _members(module) if isinstance(each, Optimizer))


def _members(owner: object) -> Iterator[Module | Optimizer]:
    for _, value in sorted(vars(owner).items()):
        if isinstance(value, dict):
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Module | Optimizer):
                yield item
