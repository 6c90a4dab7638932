"""The examples that use messages. Most run their `main()` in the pools' ranks."""

import contextlib
import copy
import importlib
import io
import random
import sys
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

import omnidist
from support.envs import plan_fault
from support.jobs import REPOSITORY, TESTS, importing_from, wait_until
from support.ranks import bits
from support.resuming import rounds_in

EXAMPLES = REPOSITORY / "examples"


def load(name):
    """Import an example. pyproject.toml puts their folder on the path."""
    return importlib.import_module(name)


def run_main(name, flags, csv):
    """Run an example's `main()` on this rank of a pool, and return what it printed."""
    argv = [name, f"--parallel={omnidist.world_size()}", f"--csv={csv}", *flags.split()]
    output, threads = io.StringIO(), torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, a lone rank's threads wait for each other.
    try:
        with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(output):
            load(name).main()
    finally:
        torch.set_num_threads(threads)
    omnidist.barrier()
    if omnidist.world_size() > 1:
        assert omnidist.recv(tag=None, timeout=0) is None  # Nothing is left unread.
        omnidist.barrier()
    return output.getvalue()


@contextlib.contextmanager
def spy_on(owner, name, record):
    """Yield a list that gets `record(*arguments)` just before each call of `owner.name`."""
    records, original = [], getattr(owner, name)

    def spy(*args):
        records.append(record(*args))
        return original(*args)

    with mock.patch.object(owner, name, spy):
        yield records


def read_log(path):
    header, *rows = path.read_text().splitlines()
    return dict(zip(header.split(","), np.loadtxt(rows, delimiter=",").T, strict=True))


def papers_vtrace(rewards, values, last_value, ratios, gamma):
    """Equation 1 and section 4.2 of Espeholt et al. (2018), for steps of one episode."""
    n, rho, c = len(rewards), np.minimum(1, ratios), np.minimum(1, ratios)
    v = np.append(values, last_value)
    delta = rho * (rewards + gamma * v[1:] - v[:-1])
    targets = [
        v[s] + sum(gamma ** (t - s) * np.prod(c[s:t]) * delta[t] for t in range(s, n))
        for s in range(n + 1)
    ]
    return targets[:-1], rho * (rewards + gamma * np.array(targets[1:]) - values)


def test_vtrace_equals_the_papers_sums_episode_by_episode():
    impala, rng = load("impala"), np.random.default_rng(0)
    rewards, values, next_values = rng.normal(size=(3, 30, 4))
    acting, learning = rng.uniform(0.1, 0.9, (2, 30, 4))
    ended = rng.random((30, 4)) < 0.2
    terminated = ended & (rng.random((30, 4)) < 0.5)
    assert terminated.any() and (ended & ~terminated).any()
    next_values[:-1] = np.where(ended[:-1], next_values[:-1], values[1:])

    tensor = torch.from_numpy
    seen = impala.Experience(
        None, None, tensor(acting).log(), tensor(rewards), None, tensor(terminated), tensor(ended)
    )
    actual = np.array(
        impala.vtrace(seen, tensor(learning).log(), tensor(values), tensor(next_values))
    )
    for env in range(4):
        for steps in np.split(np.arange(30), ended[:-1, env].nonzero()[0] + 1):
            at, end = (steps, env), (steps[-1], env)
            last_value = 0 if terminated[end] else next_values[end]
            ratios = learning[at] / acting[at]
            expected = papers_vtrace(rewards[at], values[at], last_value, ratios, impala.GAMMA)
            np.testing.assert_allclose(actual[:, steps, env], expected, atol=1e-9)


@pytest.mark.parametrize("size", [1, 3])
def test_impala_reports_the_age_of_the_policy_that_really_acted(pools, size, tmp_path):
    def run():
        def record(policy, critic, optimizer, seen):
            return copy.deepcopy(policy), seen

        with spy_on(load("impala"), "update", record) as updates:
            output = run_main("impala", "--steps 1000 --num-envs 4 --horizon 8 --lr 3e-3", csv)

        def error(policy, seen):
            log_probs = policy(seen.obs).log_softmax(-1).gather(-1, seen.actions[..., None])
            return (log_probs[..., 0] - seen.log_probs).abs().max().item()

        # Each rollout's probabilities tell which of the learner's policies it came from.
        ages = []
        for now, (_, seen) in enumerate(updates):
            errors = [error(policy, seen) for policy, _ in updates[now::-1]]
            assert min(errors) < 1e-5
            ages.append(int(np.argmin(errors)))
        return output, ages

    csv = tmp_path / "log.csv"
    (output, ages), *actors = pools(size, "shm").run(run)
    assert actors == [("", [])] * (size - 1)
    assert read_log(csv)["steps"].tolist() == list(range(32, 1001, 32))
    assert read_log(csv)["staleness"].tolist() == ages
    assert output.endswith(f"Staleness in updates: mean {np.mean(ages):.2f}, most {max(ages)}.\n")
    assert size > 1 or max(ages) == 0


def test_a_lone_impala_learns(pools, tmp_path):
    """With nobody to wait for, the run does not depend on timing."""
    flags = "--target-return 60 --steps 100000"
    [output] = pools(1, "shm").run(run_main, "impala", flags, tmp_path / "log.csv")
    returns = read_log(tmp_path / "log.csv")["return_100"]
    assert returns[5] < 35 and returns[-2] < 60 <= returns[-1]
    assert "Reached 60 on CartPole-v1" in output


FLAKY = """
import gymnasium as gym
from support.envs import Counter

class Flaky(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.faults, self.steps = Counter("."), 0

    def step(self, action):
        self.steps += 1
        self.faults.index = self.steps
        self.faults.may_fail("step")
        return super().step(action)

gym.register("Flaky-v0", lambda: Flaky())
"""


def test_impala_survives_a_flaky_simulator(jobs):
    (jobs.folder / "flaky.py").write_text(FLAKY)
    for step, fault in (10, "raise"), (30, "segfault"), (50, "hang in C"):
        plan_fault(jobs.folder, step, "step", fault)
    flags = ["--parallel=2", "--env=flaky:Flaky-v0", "--num-envs=2", "--steps=8000", "--timeout=2"]
    command = [sys.executable, EXAMPLES / "impala.py", *flags]
    result = jobs.start(command, importing_from(jobs.folder, TESTS)).finish()
    assert result.status == 0 and "after 8,000 steps" in result.stdout, result
    assert result.stderr.count("omnidist: restart") == 3
    assert all(cause in result.stderr for cause in ("SimulatorError", "SIGSEGV", "hang_in_c"))


def test_impala_goes_on_after_a_kill_and_saves_on_sigterm_to_all(jobs):
    def rows():
        assert job.process.poll() is None, job.so_far()
        return csv.read_text().count("\n") - 1 if csv.exists() else 0

    flags = "--parallel=2 --steps=1000000000 --target-return=inf --checkpoint=c.pt --job-restarts=1"
    job = jobs.start([sys.executable, EXAMPLES / "impala.py", *flags.split()])
    csv = jobs.folder / "runs" / "impala.csv"
    wait_until(lambda: rows() > 3, 120)
    job.find_rank(0).kill()
    wait_until(lambda: "resuming from c.pt" in job.so_far().stderr, 120)
    for each in jobs.processes():
        each.terminate()
    result = job.finish()
    assert result.status == 143 and "Error" not in result.stderr, result
    steps = read_log(csv)["steps"].tolist()
    assert steps == [320 * n for n in range(1, rounds_in(jobs.folder / "c.pt") + 1)]


@pytest.mark.parametrize(
    ("name", "flags", "limit", "first", "second"),
    [
        ("ppo_actors", "--num-envs 4 --batch 64 --minibatches 2 --epochs 1", "--steps", 192, 320),
        ("sac", "--warm-up 20 --chunk 10 --hidden 8 --eval-episodes 1", "--steps", 30, 50),
        ("es", "--env CartPole-v1 --pairs 4 --eval-episodes 1", "--generations", 3, 5),
    ],
)
def test_a_learner_resumes_from_its_checkpoint(pools, tmp_path, name, flags, limit, first, second):
    def train(amount, label):
        arguments = f"{flags} {limit} {amount} --checkpoint {tmp_path / label}.pt"
        pools(3, "shm").run(run_main, name, arguments, tmp_path / "log.csv")
        return (tmp_path / "log.csv").read_text().splitlines()

    before, after = train(first, "resumed"), train(second, "resumed")
    assert (len(before), len(after)) == (1 + 3, 1 + 5) and after[:4] == before
    saved, _ = omnidist.load_checkpoint(tmp_path / "resumed.pt")
    optimizer = saved.get("optimizer") or saved["optimizers"][0]
    assert optimizer["state"][0]["step"] == {"ppo_actors": 10, "sac": 15, "es": 5}[name]
    if name == "es":  # Its results do not depend on timing.
        assert after == train(second, "whole")


@pytest.mark.parametrize("name", ["ppo", "ppo_actors"])
def test_ppo_counts_its_steps_on_after_a_change_of_batch(pools, tmp_path, name):
    flags = f"--num-envs 4 --minibatches 2 --epochs 1 --checkpoint {tmp_path / 'c.pt'}"
    for sizes in "--batch 64 --steps 128", "--batch 128 --steps 400":
        pools(2, "shm").run(run_main, name, f"{flags} {sizes}", tmp_path / "log.csv")
    assert read_log(tmp_path / "log.csv")["steps"].tolist() == [64, 128, 256, 384]


@pytest.mark.parametrize(("size", "ratio"), [(1, 1.5), (3, 0.25)])
def test_sac_keeps_its_ratio_and_holds_the_actors_back(pools, size, ratio, tmp_path):
    def run():
        flags = (
            f"--ratio {ratio} --steps {steps} --warm-up 100 --chunk {chunk} --hidden 8 --batch 8"
        )
        with (
            spy_on(load("sac").Learner, "update", lambda learner: learner.steps) as updates,
            spy_on(gym.wrappers.TimeLimit, "step", lambda env, action: None) as taken,
        ):
            run_main("sac", f"{flags} --eval-episodes 1", tmp_path / "log.csv")
        return updates, len(taken)

    steps, chunk = 100 + round(60 / ratio), 6  # The last chunk is only partly used.
    updates, taken = zip(*pools(size, "shm").run(run), strict=True)
    log = read_log(tmp_path / "log.csv")
    assert log["steps"].tolist() == [*range(chunk, steps, chunk), steps]
    owed = [int(ratio * max(0, n - 100)) for n in log["steps"]]
    assert [sum(at <= n for at in updates[0]) for n in log["steps"]] == owed
    assert log["updates"].tolist() == owed and owed[-1] == 60
    # Each actor may have two chunks in the queue, and one unsent. The evaluation takes 200 steps.
    unused = sum(taken) - 200 - len(owed) * chunk
    assert 0 <= unused <= (size - 1) * 3 * chunk
    assert size == 1 or taken[0] == 200


def test_sacs_log_probabilities_are_those_of_a_squashed_gaussian():
    torch.manual_seed(0)
    policy, obs = load("sac").Policy(3, 8, 2).double(), torch.randn(10, 3, dtype=torch.float64)
    actions, log_probs = policy(obs)
    mean, log_std = policy.network(obs).chunk(2, -1)
    squashed = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), [torch.distributions.TanhTransform()]
    )
    torch.testing.assert_close(log_probs[:, 0], squashed.log_prob(actions).sum(-1))


def test_a_weak_team_takes_over_parameters_and_optimizer_and_perturbs_the_settings(pools, tmp_path):
    scores = [(1, 2), (4, 3), (5, 5), (6, 7)]  # For each round, of ranks 0-1 and of rank 2.

    def run():
        def state(member, *_):
            tensors = member.networks.state_dict(), member.optimizer.state_dict()["state"]
            return bits(tensors), dict(member.settings), member.optimizer.param_groups[0]["lr"]

        def evaluate(member):
            after.append(state(member))
            return scores[len(after) - 1][omnidist.everyone().rank // 2]

        member, after = load("pbt").Member, []
        with (
            spy_on(member, "train", state) as before,
            mock.patch.object(member, "evaluate", evaluate),
        ):
            run_main("pbt", "--teams 2 --rounds 4 --updates 2 --num-envs 3", tmp_path / "log.csv")
        return before, after

    first, mate, second = pools(3, "shm").run(run)
    assert mate == first
    for done, (weak, strong) in enumerate([(first, second), (second, first)]):
        tensors, settings, _ = strong[1][done]
        assert all(own != other for own, other in zip(weak[1][done][0], tensors, strict=True))
        assert strong[0][done + 1] == strong[1][done]
        assert weak[0][done + 1][0] == tensors
        _, perturbed, lr = weak[1][done + 1]
        assert {round(perturbed[key] / settings[key], 6) for key in settings} <= {0.8, 1.25}
        assert lr == perturbed["lr"]
    for before, after in (first, second):
        assert before[3] == after[2]  # A tie changes nothing.
    assert read_log(tmp_path / "log.csv")["copies"].tolist() == [1, 1, 0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("share", "weak", "strong"), [(0, [], []), (0.25, [4, 1], [0, 3]), (0.5, [4, 1], [0, 3])]
)
def test_pbt_pairs_the_bottom_with_the_top_and_leaves_the_middle(share, weak, strong):
    pbt = load("pbt")
    standings = [pbt.Standing(i, i, score, {}) for i, score in enumerate([7, 2, 5, 9, 1])]
    pairs = pbt.select(standings, share, random.Random(0))
    assert [pair[0].team for pair in pairs] == weak
    assert all(pair[1].team in strong for pair in pairs)


def test_a_lone_pbt_trains_one_team(pools, tmp_path):
    pools(1, "shm").run(run_main, "pbt", "--rounds 2 --updates 30", tmp_path / "log.csv")
    log = read_log(tmp_path / "log.csv")
    assert log["team"].tolist() == log["copies"].tolist() == [0, 0]
    assert log["return"][-1] > 45  # A random policy earns 22.


def test_es_learns_the_same_bits_on_one_rank_and_on_three(pools, tmp_path):
    def run():
        csv = tmp_path / f"{omnidist.world_size()}.csv"
        flags = "--env CartPole-v1 --generations 8 --pairs 12 --lr 0.05 --eval-episodes 1"
        with spy_on(load("es"), "play", lambda env, theta, seed: theta) as played:
            run_main("es", flags, csv)
        return len(played), bits(played[-1])  # On rank 0, the last is the final policy.

    [(episodes, lone)] = pools(1, "shm").run(run)
    master, *workers = pools(3, "shm").run(run)
    assert master == (1, lone)
    assert sum(count for count, _ in workers) == episodes - 1 == 8 * 12 * 2
    assert (tmp_path / "1.csv").read_text() == (tmp_path / "3.csv").read_text()
    returns = read_log(tmp_path / "3.csv")["return"]
    assert returns[-1] > 2 * returns[0]


def test_es_gives_the_other_jobs_to_the_worker_that_is_free(pools):
    def run():
        es, rank, done = load("es"), omnidist.get_rank(), 0
        if rank == 0:
            results = es.hand_out(list(range(6)), None)
            for worker in (1, 2):
                omnidist.send(None, worker)
            return results
        while (job := omnidist.recv(0).value) is not None:
            done += 1
            if rank == 1:
                omnidist.recv(2)  # Its first job lasts until the other worker has had five.
            elif done == 5:
                omnidist.send("go on", 1)
            omnidist.send(10 * job, 0)
        return done

    assert pools(3, "shm").run(run) == [[0, 10, 20, 30, 40, 50], 1, 5]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("impala", "--env Pendulum-v1", "needs discrete"),
        ("impala", "--steps 10", "--steps"),
        ("sac", "--env CartPole-v1", "needs a bounded vector"),
        ("sac", "--ratio 0", "--ratio"),
        ("pbt", "--env Pendulum-v1", "needs discrete"),
        ("pbt", "--replace 0.6", "--replace"),
        ("es", "--sigma 0", "--sigma"),
    ],
)
def test_what_cannot_be_trained_is_refused(name, flags, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    with pytest.raises(SystemExit):
        load(name).parse_arguments()
    assert message in capsys.readouterr().err.splitlines()[-1]
