"""`replicate` in the real SAC of Tianshou and of TorchRL, on the right module and on wrong ones."""

import copy
import importlib.util

import gymnasium as gym
import pytest
import torch
from torch import nn

import omnidist as od
from omnidist import DesyncError, get_rank
from omnidist.testing import RankPool
from support.ranks import agreed, bits

UPDATES, BATCH = 8, 16

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    """A separate pool, since these libraries change global settings when they are imported."""
    with RankPool(2, env={"NUMBA_DISABLE_JIT": "1"}, timeout=150) as pool:
        yield pool


def tianshou_sac():
    """Return the modules by name, and a function that makes one update on this rank's episodes."""
    from tianshou.algorithm import SAC
    from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
    from tianshou.utils.torch_utils import policy_within_training_step

    envs = DummyVectorEnv([lambda: gym.make("Pendulum-v1")])
    envs.seed(od.seed_all(0))
    body = Net(state_shape=3, hidden_sizes=[16])
    actor = ContinuousActorProbabilistic(preprocess_net=body, action_shape=[1], unbounded=True)
    critic = ContinuousCritic(
        preprocess_net=Net(state_shape=3, action_shape=1, hidden_sizes=[16], concat=True)
    )
    policy, adam = SACPolicy(actor=actor, action_space=envs.action_space[0]), AdamOptimizerFactory()
    alpha = AutoAlpha(-1, 0.0, adam)
    sac = SAC(policy=policy, policy_optim=adam, critic=critic, critic_optim=adam, alpha=alpha)
    collector = Collector(sac, envs, VectorReplayBuffer(200, 1))
    collector.reset()

    def update():
        with policy_within_training_step(policy):
            collector.collect(n_step=BATCH)
            sac.update(collector.buffer, BATCH)

    return {"whole": sac, "policy": policy, "actor": actor, "critic": critic}, update


def torchrl_sac():
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.envs import GymEnv
    from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import SACLoss, SoftUpdate

    env = GymEnv("Pendulum-v1")
    env.set_seed(od.seed_all(0))
    net = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[16]), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic)
    optimizer, targets = torch.optim.Adam(loss.parameters()), SoftUpdate(loss, tau=0.1)

    def update():
        with torch.no_grad():
            batch = env.rollout(BATCH, actor)
        losses = loss(batch)
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        targets.step()

    return {"whole": loss, "actor": actor, "critic": critic}, update


def installed(make):
    name = make.__name__.removesuffix("_sac")
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}")


@pytest.mark.parametrize(
    "make", [pytest.param(make, marks=installed(make)) for make in (tianshou_sac, torchrl_sac)]
)
def test_the_outermost_module_trains_one_model(ranks, make):
    def train(replicates):
        parts, update = make()
        whole, seen = parts["whole"], []
        od.replicate(whole) if replicates else od.sync_params(whole)
        trainable = [param for param in whole.parameters() if param.requires_grad]
        before = copy.deepcopy(trainable)
        for _ in range(UPDATES):
            update()
            seen.append(bits([*whole.parameters(), *whole.buffers()]))
        return seen, not any(map(torch.equal, before, trainable))

    assert agreed(ranks, train, True)[1]
    (first, _), (second, _) = ranks.run(train, False)  # The control: without it, the ranks diverge.
    assert first[-1] != second[-1]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        pytest.param(tianshou_sac, ["policy"], marks=installed(tianshou_sac)),
        pytest.param(tianshou_sac, ["actor", "critic"], marks=installed(tianshou_sac)),
        pytest.param(torchrl_sac, ["actor", "critic"], marks=installed(torchrl_sac)),
    ],
)
def test_replicating_only_the_networks_is_an_error_within_three_updates(ranks, make, names):
    def run():
        parts, update = make()
        od.replicate([parts[name] for name in names])
        with pytest.raises(DesyncError, match="Replicate the outermost module"):
            for _ in range(3):
                update()
        return get_rank()

    assert ranks.run(run) == [0, 1]
