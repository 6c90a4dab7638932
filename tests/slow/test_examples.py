"""The examples, run as a user would on two ranks."""

import importlib.util
import re
import signal
import subprocess
import sys
from argparse import Namespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import omnidist
from support.gpus import device  # noqa: F401 (a fixture)
from support.jobs import REPOSITORY, wait_until
from support.ranks import bits

pytestmark = pytest.mark.timeout(600)

# A task with continuous actions that is learnt in seconds. Doing nothing earns -3.3; the best is 0.
MIRROR = """
import gymnasium as gym
import numpy as np

class Mirror(gym.Env):
    observation_space = gym.spaces.Box(40, 60, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def draw(self):
        self.wanted = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return 50 + 10 * self.wanted

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -float((action - self.wanted)[0] ** 2)
        return self.draw(), reward, False, False, {}

gym.register("Mirror-v0", Mirror, max_episode_steps=10)
"""


def start(jobs, name, flags="", **options):
    script = REPOSITORY / "examples" / f"{name}.py"
    return jobs.start([sys.executable, script, *flags.split()], **options)


def finish(job):
    result = job.finish(timeout=500)
    assert result.status == 0, result
    return result


def read_log(jobs, name):
    header, *rows = (jobs.folder / "runs" / f"{name}.csv").read_text().splitlines()
    return dict(zip(header.split(","), np.loadtxt(rows, delimiter=",").T, strict=True))


@pytest.fixture(scope="module")
def ppo():
    spec = importlib.util.spec_from_file_location("ppo", REPOSITORY / "examples" / "ppo.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_quickstart_fits_its_model(jobs):
    result = finish(start(jobs, "quickstart"))
    errors = [float(line.split()[-3]) for line in result.stdout.splitlines()]
    assert len(errors) == 6
    assert errors[0] > 5 and errors[-1] < 0.001
    assert result.stderr == ""


def test_ppo_solves_cartpole_and_keeps_nothing_to_resume_from(jobs):
    result = finish(start(jobs, "ppo", "--parallel 2"))
    log = read_log(jobs, "ppo")
    assert log["return_100"][0] < 50
    assert log["return_100"][-2] < 475 <= log["return_100"][-1]
    assert result.stdout.startswith("Reached 475 on CartPole-v1") and result.stdout.count("\n") == 1
    assert result.stderr.count("0.00/500k") == 1  # One progress bar.
    assert [path.name for path in (jobs.folder / "runs").iterdir()] == ["ppo.csv"]


def test_the_demo_learns_to_hop(jobs):
    """Runs the command of `make demo`, with a lower target."""
    plan = subprocess.check_output(["make", "--dry-run", "demo"], cwd=REPOSITORY, text=True)
    [flags] = re.findall(r"examples/ppo.py (.*--parallel 2)", plan)
    result = finish(start(jobs, "ppo", f"{flags} --target-return 100"))
    assert result.stdout.startswith("Reached 100 on Hopper-v5")
    assert read_log(jobs, "ppo")["return_100"][0] < 30


def test_ppo_stops_on_sigterm_and_resumes(jobs):
    (jobs.folder / "mirror.py").write_text(MIRROR)
    flags = (
        "--parallel 2 --env mirror:Mirror-v0 --num-envs 5 --batch 500 --minibatches 4 --gamma 0.5 "
        "--lr 5e-3 --max-kl 0.01 --checkpoint saved.pt"
    )
    env = {"PYTHONPATH": f"{jobs.folder}:{REPOSITORY}"}
    csv = jobs.folder / "runs" / "ppo.csv"

    job = start(jobs, "ppo", f"{flags} --steps 100000000", env=env)
    wait_until(lambda: csv.exists() or job.process.poll() is not None, 120)
    wait_until(lambda: job.process.poll() is not None or csv.read_text().count("\n") > 15, 120)
    job.process.send_signal(signal.SIGTERM)
    assert (result := job.finish()).status == 143 and not result.stdout, result
    before, steps = csv.read_text(), int(read_log(jobs, "ppo")["steps"][-1])

    csv.write_text(f"{before}a row that a crash left behind, after the last checkpoint\n")
    result = finish(start(jobs, "ppo", f"{flags} --steps {steps + 1500}", env=env))
    assert f"resuming from saved.pt at round {steps // 500}," in result.stderr
    assert csv.read_text().startswith(before)
    log = read_log(jobs, "ppo")
    assert log["steps"].tolist() == list(range(500, steps + 1501, 500))
    assert set(log["episodes"]) == {50}  # The episodes of both ranks.
    assert log["epochs"].min() < 10  # The KL stopped some updates.
    assert log["return"][0] < -6
    assert log["return"][-3:].min() > -3  # Policy and normaliser both came back.

    with pytest.warns(UserWarning):  # Saved by two ranks, read by one.
        saved, _ = omnidist.load_checkpoint(jobs.folder / "saved.pt")
    assert saved["agent"]["obs_stats.count"] == steps + 1500
    assert saved["optimizer"]["state"][0]["step"] == 4 * log["epochs"].sum()


def test_ppo_on_workers_ends_with_the_weights_that_it_has_without(jobs, device):  # noqa: F811
    def train(name, flags):
        flags += f" --env Pendulum-v1 --steps 3072 --batch 1024 --num-envs 4 --device {device}"
        finish(start(jobs, "ppo", f"{flags} --checkpoint {name}.pt"))
        saved, _ = omnidist.load_checkpoint(jobs.folder / f"{name}.pt")
        assert len(saved["recent"]) == 12
        return bits([saved["agent"], saved["optimizer"]["state"], list(saved["recent"])])

    assert train("workers", "--workers 2") == train("plain", "")


def test_ppo_advantages_equal_those_of_a_replay_episode_by_episode(ppo):
    gamma, decay, horizon = 0.9, 0.8, 80
    gym.register("Short-v0", gym.spec("CartPole-v1").entry_point, max_episode_steps=18)
    try:
        collector, env = ppo.Collector("Short-v0", 2, gamma), gym.make("Short-v0")
    finally:
        del gym.registry["Short-v0"]
    torch.manual_seed(0)
    agent = ppo.Agent(4, env.action_space)
    collector.reset(7)
    seen, returns = collector.collect(agent, horizon)
    args = Namespace(normalize=False, gamma=gamma, gae_lambda=decay)
    advantages = ppo.make_batch(agent, seen, args)[-1].view(horizon, 2)

    def value(obs):
        return agent.critic(torch.from_numpy(obs)).item()

    lengths, endings = [], set()
    for column in range(2):
        obs, episodes = env.reset(seed=7 + column)[0], [[]]
        for action in seen.actions[:, column].tolist():
            after, reward, terminated, truncated, _ = env.step(action)
            episodes[-1].append(reward + (0 if terminated else gamma * value(after)) - value(obs))
            obs = after
            if terminated or truncated:
                endings.add(terminated)
                lengths.append(len(episodes[-1]))
                episodes.append([])
                obs = env.reset()[0]
        expected = [
            sum((gamma * decay) ** k * error for k, error in enumerate(errors[t:]))
            for errors in episodes
            for t in range(len(errors))
        ]
        np.testing.assert_allclose(advantages[:, column], expected, atol=1e-4)
    assert endings == {True, False}
    assert sorted(returns) == sorted(lengths)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env FrozenLake-v1", "needs vectors"),
        ("--batch 8", "--batch"),
        ("--epochs 0", "--epochs"),
    ],
)
def test_ppo_refuses_what_it_cannot_train(ppo, flags, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ppo.py", *flags.split()])
    with pytest.raises(SystemExit):
        ppo.parse_arguments()
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_ppo_with_actors_learns_from_batches_at_most_one_update_old(jobs):
    flags = "--parallel 3 --num-envs 5 --batch 1000 --minibatches 4 --epochs 4 --lr 2e-3"
    result = finish(start(jobs, "ppo_actors", f"{flags} --target-return 80 --steps 60000"))
    log = read_log(jobs, "ppo_actors")
    assert result.stdout.startswith("Reached 80") and result.stderr == ""
    assert log["return_100"][0] < 40 and log["return_100"][-1] >= 80
    assert log["staleness"].max() <= 1
    assert log["steps"].tolist() == list(range(1000, int(log["steps"][-1]) + 1, 1000))


def test_ppo_lagrangian_ends_within_a_limit_that_binds(jobs):
    result = finish(start(jobs, "ppo_lagrangian", "--parallel 2"))
    log = read_log(jobs, "ppo_lagrangian")
    assert "within the limit of 10" in result.stdout
    assert log["return"][0] < 10 and log["return"][-1] > 28
    assert log["cost"][-1] <= 10
    assert log["multiplier"][-20:].min() > 0.1  # The limit still holds the policy back.


def test_trpo_learns_within_its_trust_region(jobs):
    finish(start(jobs, "trpo", "--parallel 2 --updates 12 --num-envs 15 --horizon 120"))
    log = read_log(jobs, "trpo")
    assert log["steps"][-1] == 12 * 15 * 120
    assert log["return"][0] < 40 and np.nanmax(log["return"][-3:]) > 120
    assert log["kl"].min() > 0.002 and log["kl"].max() <= 0.01


def test_local_sgd_learns(jobs):
    finish(start(jobs, "local_sgd", "--parallel 2 --rounds 25"))
    log = read_log(jobs, "local_sgd")
    assert log["steps"][-1] == 25 * 200 * 2
    assert log["return_20"][0] < 40 and log["return_20"][-1] > 80


def test_the_learning_benchmark_reports_kept_runs_without_repeating_them(jobs):
    for seed, final in [(1, 2000), (2, 2300), (3, 2600)]:
        rows = f"steps,seconds,return_100\n2048,1,nan\n4096,{seed**2},{final}\n"
        (jobs.folder / f"Hopper-v4-ranks2-seed{seed}.csv").write_text(rows)
    (jobs.folder / "CartPole-v1-ranks1-seed1.partial").write_text(rows)
    script = REPOSITORY / "benchmarks" / "learning.py"
    flags = ["--envs", "Hopper-v4", "--runs", ".", "--figure", "curves.png"]
    finish(jobs.start([sys.executable, script, *flags]))
    assert (jobs.folder / "table.md").read_text(encoding="utf-8").splitlines()[2:4] == [
        "| Hopper-v4 | 4,096 | 2 | 2300.0 ± 244.9 | 2000.0, 2300.0, 2600.0 | 2382.9 ± 271.7 | 4 |",
        "",
    ]
    assert (jobs.folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_each_team_of_seeds_ends_with_the_bits_of_a_job_of_its_own(jobs):
    flags, env = "--steps 3000 --batch 1000 --epochs 2", {"OMP_NUM_THREADS": "1"}
    teams = start(jobs, "seeds", f"--parallel 4 --seeds 2 --checkpoint t.pt {flags}", env=env)
    *_, first, second, summary = finish(teams).stdout.splitlines()
    finish(start(jobs, "ppo", f"--parallel 2 --seed 2 --checkpoint job.pt {flags}", env=env))

    with pytest.warns(UserWarning, match="saved at world size 2"):
        one, two, job = [
            omnidist.load_checkpoint(jobs.folder / f"{name}.pt")[0]
            for name in ("t-seed1", "t-seed2", "job")
        ]
    assert two["recent"] == job["recent"] != one["recent"]
    for part in ("agent", "optimizer"):
        assert bits(two[part]) == bits(job[part]) != bits(one[part])
    returns = [np.mean(team["recent"]) for team in (one, two)]
    assert [first, second] == [f"seed {n}: return {x:.1f}" for n, x in enumerate(returns, 1)]
    assert summary.startswith(
        f"mean {np.mean(returns):.1f}, standard deviation {np.std(returns):.1f}"
    )


def test_seeds_starts_its_teams_again_after_a_kill(jobs):
    job = start(jobs, "seeds", "--job-restarts 1 --steps 64 --batch 64 --num-envs 2 --epochs 1")
    job.find_rank(1).kill()
    result = finish(job)
    assert "starting all ranks again (1 of 1)" in result.stderr and "seed 2: " in result.stdout
