"""The advice of docs/libraries.md holds in the real Tianshou, TorchRL and skrl."""

import copy
import importlib.util

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import omnidist as od
from omnidist import DesyncError, get_rank
from omnidist.testing import RankPool
from support.docs import code_in
from support.ranks import agreed, bits

UPDATES, BATCH = 8, 16
PAGE = "docs/libraries.md"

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
        names = {"od": od, "algorithm": whole, "loss_module": whole}
        exec(line, names) if replicates else od.sync_params(whole)
        trainable = [param for param in whole.parameters() if param.requires_grad]
        before = copy.deepcopy(trainable)
        for _ in range(UPDATES):
            update()
            seen.append(bits([*whole.parameters(), *whole.buffers()]))
        return seen, not any(map(torch.equal, before, trainable))

    line = code_in(PAGE, "Tianshou" if make is tianshou_sac else "TorchRL")[0]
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


@installed(tianshou_sac)
def test_pooling_tianshous_statistics_counts_each_sample_once(ranks):
    def run(block):
        from tianshou.env import DummyVectorEnv, VectorEnvNormObs

        envs, seen = VectorEnvNormObs(DummyVectorEnv([lambda: gym.make("Pendulum-v1")] * 2)), []
        envs.seed(od.seed_all(0))
        for steps in 3 + get_rank(), 9 - 5 * get_rank():
            for _ in range(steps):
                envs.reset()
                seen += [env.unwrapped._get_obs() for env in envs.get_env_attr("unwrapped")]
            exec(block, {"od": od, "envs": envs})
        return seen, envs.obs_rms.mean, envs.obs_rms.var

    results = ranks.run(run, code_in(PAGE, "Tianshou")[1])
    seen = np.concatenate([each[0] for each in results])
    for _, mean, var in results:
        np.testing.assert_allclose([mean, var], [seen.mean(0), seen.var(0)], atol=1e-5)


@installed(torchrl_sac)
def test_pooling_torchrls_normalisers_gives_the_statistics_of_all_samples(ranks):
    def run(block):
        from torchrl.envs import GymEnv, ObservationNorm, TransformedEnv, VecNormV2

        fixed = ObservationNorm(in_keys=["observation"], out_keys=["fixed"])
        running = VecNormV2(["observation"], ["running"], decay=1.0)
        env = TransformedEnv(GymEnv("Pendulum-v1"), fixed)
        env.set_seed(od.seed_all(0))
        fixed.init_stats(20, key="observation")
        own_loc, seen = fixed.loc.clone(), []
        env.append_transform(running)
        for _ in range(2):
            seen += [env.reset()["observation"] for _ in range(10)]
            exec(block, {"od": od, "observation_norm": fixed, "vec_norm": running})
        return torch.stack(seen), running.loc["observation"], own_loc, fixed.loc

    seen, means, own_locs, locs = zip(*ranks.run(run, code_in(PAGE, "TorchRL")[1]), strict=True)
    for mean in means:
        torch.testing.assert_close(mean, torch.cat(seen).mean(0))
    assert bits(locs[0]) == bits(locs[1]) == bits(own_locs[0]) != bits(own_locs[1])


@pytest.mark.skipif(not importlib.util.find_spec("skrl"), reason="needs skrl")
def test_skrl_steps_the_vector_as_it_does_gymnasiums_and_fails_in_a_rank(ranks):
    def observations(block):
        names = {"make_env": lambda: gym.make("Pendulum-v1")}
        exec(block, names)
        (env := names["env"]).unwrapped.reset(seed=0)
        env.reset()
        seen = [env.step(torch.ones(32, 1))[:4] for _ in range(3)]
        env.close()
        return bits(seen)

    [block] = code_in(PAGE, "skrl")
    synchronous = block.replace("ParallelVectorEnv(", "gymnasium.vector.SyncVectorEnv(")
    assert observations(block) == observations("import gymnasium\n" + synchronous)
    with pytest.raises(ValueError, match="default process group twice"):
        ranks.run(lambda: importlib.import_module("skrl").__name__)
