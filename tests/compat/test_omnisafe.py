"""OmniSafe 0.5.0, unchanged, with omnidist in the place of its own distributed module."""

import csv
import importlib.util

import numpy as np
import pytest

from support.jobs import TESTS, importing_from

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("omnisafe"), reason="needs OmniSafe, which `make test` installs"
)

TRAINING = """
    import contextlib, io
    from support import omnisafe_mocks
    omnisafe_mocks.install()
    sys.modules["omnisafe.utils.distributed"] = omnidist
    import omnisafe

    def flat(module):
        return torch.nn.utils.parameters_to_vector(module.parameters()).tolist()

    # Each agent calls fork again. TRPOLag adds avg_tensor, in its conjugate gradients.
    for algorithm in "PPOLag", "TRPOLag":
        settings = {
            "train_cfgs": {"parallel": 2, "total_steps": 400, "torch_threads": 1},
            "algo_cfgs": {"steps_per_epoch": 200, "update_iters": 2, "batch_size": 50},
            "logger_cfgs": {"use_tensorboard": False, "log_dir": algorithm},
        }
        with contextlib.redirect_stdout(io.StringIO()):  # its progress bars
            agent = omnisafe.Agent(algorithm, "Simple-v0", custom_cfgs=settings)
            model = agent.agent._actor_critic
            initial = flat(model.actor)
            mean_return, _, _ = agent.learn()
        report({
            "initial": initial,
            "actor": flat(model.actor),
            "critics": flat(model.reward_critic) + flat(model.cost_critic),
            "multiplier": agent.agent._lagrange.lagrangian_multiplier.item(),
            "mean return": mean_return,
            "own returns": list(agent.agent.logger._data["Metrics/EpRet"]),
        })
"""


def test_omnisafe_trains_on_two_ranks(jobs):
    result = jobs.run(TRAINING, env=importing_from(TESTS))
    assert result.status == 0, result.stderr
    reports = result.reports
    assert len(reports) == 4
    for algorithm, first, second in zip(
        ("PPOLag", "TRPOLag"), reports[:2], reports[2:], strict=True
    ):
        returns = first.pop("own returns"), second.pop("own returns")
        assert returns[0] != returns[1], "the ranks must learn from different rollouts"
        assert first == second
        assert np.isfinite(first["actor"]).all()
        assert first["actor"] != first["initial"]
        assert first["mean return"] == pytest.approx(np.concatenate(returns).mean(), rel=1e-6)

        [log] = (jobs.folder / algorithm).rglob("progress.csv")
        rows = list(csv.DictReader(log.read_text().splitlines()))
        assert [float(row["TotalEnvSteps"]) for row in rows] == [200, 400]
        for row in rows:
            low, mean, high = (float(row[f"Train/PolicyRatio{k}"]) for k in ("/Min", "", "/Max"))
            assert low <= mean <= high
