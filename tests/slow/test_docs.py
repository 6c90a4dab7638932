"""The code in the README, the docs and the docstrings runs, and the docs agree with the code."""

import contextlib
import copy
import doctest
import functools
import importlib
import inspect
import io
import os
import random
import re
import sys
from unittest import mock

import gymnasium
import pytest
import torch

import omnidist
import reference
import tutorial
from omnidist.testing import RankPool
from support.docs import code_in, read, section
from support.gpus import device  # noqa: F401 (a fixture)
from support.jobs import REPOSITORY
from support.ranks import agreed, mlp, noise

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
# These pages list or mention names without explaining them.
NOT_THE_MANUAL = (
    "reference",
    "performance",
    "transport",
    "internals",
    "migrating",
    "platforms",
    "examples",
)
SOURCES = sorted((REPOSITORY / "omnidist").rglob("*.py"))


def test_the_readmes_loop_trains_equal_actors(jobs):
    [loop] = code_in("README.md")
    before = """
torch.manual_seed(get_rank())
actor, epochs = torch.nn.Linear(3, 1), 60
optimizer = torch.optim.SGD(actor.parameters(), lr=0.1)
collect_rollouts = lambda: torch.randn(16, 3)
loss = lambda actor, x: (actor(x) - x.sum(1, keepdim=True)).square().mean()
"""
    first, *others = jobs.run(before + loop + "report(actor.weight[0].tolist())").succeeded()
    assert others == [first] * 3
    assert first == pytest.approx([1, 1, 1], abs=1e-3)


def test_the_guides_script_learns(jobs):
    script, _config, _profile = code_in("docs/guide.md")  # Tests below run the other two.
    (jobs.folder / "guide.py").write_text(script)
    result = jobs.start([sys.executable, "guide.py"]).finish()
    result.succeeded()
    returns = [int(line.split()[-1]) for line in result.stdout.splitlines()]
    assert returns[0] < 40 and returns[-1] >= 150


def test_the_guide_gives_all_ranks_one_random_configuration(pools):
    def run(block):
        random.seed(omnidist.get_rank())
        exec(block, names := {"od": omnidist, "random": random})
        return names["config"]

    [block] = code_in("docs/guide.md", "Traps")
    assert 1e-4 <= agreed(pools(2, "shm"), run, block)["lr"] <= 1e-2


def test_the_replicate_pages_script_trains_equal_models(jobs):
    [script] = code_in("docs/replicate.md")
    first, second = jobs.run(script + "report(model.weight[0].tolist())").succeeded()
    assert first == second == pytest.approx([1, 1, 1], abs=1e-3)


def test_the_parent_that_goes_on_scores_what_its_ranks_have_saved(jobs):
    block = next(block for block in code_in("docs/launching.md") if "init()" in block)
    script = block.replace("fork(4)", "fork(2)") + 'save_checkpoint("run/last.pt", {"policy": -3})'
    jobs.run("evaluate = abs\n" + script).succeeded()
    saved = torch.load(jobs.folder / "run/scored.pt", weights_only=True)
    assert saved["shared"] == {"policy": -3, "score": 3}


def recipe(marker):
    [block] = [block for block in code_in("docs/rl.md", "Recipes") if marker in block]
    return block


def test_the_sb3_pages_code_learns(pools, tmp_path):
    def run(block):
        with contextlib.redirect_stdout(io.StringIO()) as output, mock.patch.dict(os.environ):
            os.environ["SB3_LOGDIR"] = str(tmp_path)
            exec(block, {"od": omnidist, "steps": 6144})
        return list(map(float, re.findall(r"ep_rew_mean +\| (\S+)", output.getvalue())))

    [block] = code_in("docs/sb3.md")
    block = block.replace('"cartpole"', repr(str(tmp_path / "cartpole")))
    returns, of_rank_1 = pools(2, "shm").run(run, block)
    assert len(returns) == 6 and returns[-1] > 1.5 * returns[0] and of_rank_1 == []
    assert os.listdir(tmp_path) == ["cartpole.zip"]


@pytest.mark.parametrize("marker", ["lerp_", "GradScaler", "torch.compile"])
def test_the_recipes_train_as_one_process_on_the_whole_batch(pools, marker):
    def run(block, ranks=None):
        ranks = ranks or [omnidist.get_rank()]
        data = [torch.cat([noise(10 * step + r, 8, 5) for r in ranks]) for step in range(20)]
        critic = mlp(ranks[0])
        names = {"od": omnidist, "torch": torch, "copy": copy, "critic": critic}
        names["batches"] = [(rows[:, :4], rows[:, 4:]) for rows in data]
        names["optimizer"] = torch.optim.SGD(critic.parameters(), 0.1)
        # The default back end would take half a minute, in the C++ compiler.
        with mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager")):
            exec(block, names)
        return critic.state_dict(), names.get("target", critic).state_dict()

    lone = recipe(marker).replace("od.replicate(critic)", "").replace("torch.compile", "")
    tolerance = 2e-3 if marker == "GradScaler" else 1e-6
    found, expected = agreed(pools(2, "shm"), run, recipe(marker)), run(lone, [0, 1])
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert not torch.allclose(found[0]["2.weight"], mlp(0)[2].weight, atol=0.02)


RL_CONTEXT = """
import os, gymnasium, torch
from omnidist import *
os.chdir(folder)
policy, observation_shape = torch.nn.Linear(4, 2), (4,)
observations = torch.full((3, 4), float(get_rank()))
observation, episode_returns, env_state = observations[0], [get_rank()], get_rank()
loss, epoch, epochs = policy(observation).sum(), 0, 2
env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
loaded_state = sync_normalizers(env)
train_one_epoch = barrier
"""


def test_the_rl_helpers_code_runs(tmp_path):
    def run(blocks):
        names = {"folder": tmp_path}
        resuming = [each for each in blocks if "run/loop.pt" in each or "run/last.pt" in each]
        for block in [RL_CONTEXT, *blocks, *resuming]:
            exec(block, names)
        assert names["counts"] == {"steps": 2000}  # The second time, the loop only restores it.
        return names["summaries"]["return"].mean, names["normalizer"].mean[0].item(), names["local"]

    # A separate pool, since the code changes the folder and signal handlers.
    with RankPool(2) as pool:
        recipes = code_in("docs/rl.md", "Recipes")
        blocks = [block for block in code_in("docs/rl.md") if block not in recipes]
        blocks += code_in("docs/checkpoints.md")
        blocks += code_in("docs/guide.md", "When more ranks pay")
        blocks += code_in("docs/stopping.md")
        assert pool.run(run, blocks) == [(0.5, 0.5, 0), (0.5, 0.5, 1)]


def test_seeding_the_action_space_gives_each_rank_its_own_repeatable_actions(pools):
    def run(block):
        exec(block, names := public_names() | {"env": gymnasium.make("Pendulum-v1")})
        return names["env"].action_space.sample().item()

    first, again = (pools(2, "shm").run(run, *code_in("docs/rl.md", "Seeds")) for _ in range(2))
    assert first == again and first[0] != first[1]


def test_the_tutorials_vector_changes_no_result_and_its_ranks_learn_and_resume(jobs):
    def train(script, updates):
        (jobs.folder / "train.py").write_text(script)
        flags = f"--env InvertedPendulum-v5 --num-envs 5 --horizon 200 --updates {updates}"
        result = jobs.start([sys.executable, "train.py", *flags.split()]).finish()
        assert result.status == 0, result
        return [line.split(",") for line in result.stdout.splitlines()[1:]]

    plain, with_vector, _, resuming = tutorial.scripts().values()
    assert "ParallelVectorEnv([" in with_vector and train(with_vector, 2) == train(plain, 2)
    steps, returns = zip(*train(resuming, 9), *train(resuming, 10), strict=True)
    assert list(map(int, steps)) == list(range(1000, 10_001, 1000))
    assert float(returns[-1]) > 2 * float(returns[0])
    with pytest.warns(UserWarning, match="world size 2"):
        saved, _ = omnidist.load_checkpoint(jobs.folder / "runs/train.pt")
    assert saved["normalizers"]["reward"]["count"] == pytest.approx(10_000, abs=1)


FAILURES_CONTEXT = """
import os, signal
from pathlib import Path
epochs = 6
make_env = lambda: gym.make("CartPole-v1")
make_policy = lambda: torch.nn.Linear(4, 2)
def train_one_epoch():
    if epoch == 0 and od.is_master():
        os.kill(envs.worker_pids[0], signal.SIGSEGV)
    if epoch == 2 and od.get_rank() == 1 and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if epoch == 3 and od.is_master():
        os.kill(os.getpid(), signal.SIGTERM)
    policy(torch.from_numpy(envs.step(envs.action_space.sample())[0])).sum().backward()
    od.avg_grads(policy)
    optimizer.step()
"""


def test_the_failures_pages_script_survives_all_three(jobs):
    (jobs.folder / "train.py").write_text(FAILURES_CONTEXT + code_in("docs/failures.md")[0])
    first, second = (jobs.start([sys.executable, "train.py"]).finish() for _ in range(2))
    assert (first.status, first.stdout) == (143, ""), first
    assert "SIGSEGV" in first.stderr and "starting all ranks again (1 of 3)" in first.stderr
    assert (second.status, second.stdout) == (0, "Training is complete.\n"), second
    assert "at round 4," in second.stderr
    saved = torch.load(jobs.folder / "runs/a/last.pt", weights_only=True)["shared"]
    assert saved["optimizer"]["state"][0]["step"] == 6


def run_learner_and_actors(block, **names):
    """Run a page's code. Return the final weight, and the weights with which the actors acted."""

    def make_policy():
        torch.nn.init.zeros_((policy := torch.nn.Linear(1, 1)).weight)
        return policy

    def learn(policy, rollout):
        assert rollout.device == policy.weight.device
        seen.append(rollout.item())
        policy.weight.data += 1

    seen, names = [], names | public_names() | {"od": omnidist}
    names |= {"make_policy": make_policy, "learn": learn}
    exec(block, names | {"collect": lambda policy, version: policy.weight.detach()}, own := {})
    return own["policy"].weight.item(), seen


def test_the_failures_pages_actors_start_from_the_restored_policy(pools, tmp_path):
    [block] = code_in("docs/failures.md", "With actors")
    block, pool = block.replace("runs/b", str(tmp_path)), pools(3, "shm")
    assert pool.run(run_learner_and_actors, block, updates=4)[0][0] == 4
    weight, seen = pool.run(run_learner_and_actors, block, updates=7)[0]
    assert weight == 7 and len(seen) == 3 and min(seen) == 4


def test_the_gpus_pages_learner_trains_on_its_device(pools, device):  # noqa: F811
    [block] = code_in("docs/gpus.md", "A learner on the GPU, and actors on the CPU")
    results = pools(3, "shm").run(run_learner_and_actors, block, updates=20, learner_device=device)
    weight, seen = results[0]
    assert weight == len(seen) == 20 and max(seen) > 0


def test_the_sweep_gives_all_ranks_each_trials_values_and_starts_them_once():
    def train(lr):
        assert omnidist.all_gather_object(lr) == [lr, lr]
        return os.getpid() + lr

    block = code_in("docs/launching.md", "Notebooks and sweeps")[-1]
    exec(block, names := {"train": train})
    trials = names["study"].trials
    assert len({trial.params["lr"] for trial in trials}) == 20
    assert len({round(trial.value - trial.params["lr"]) for trial in trials}) == 1


def public_names():
    return {name: getattr(omnidist, name) for name in omnidist.__all__}  # Some load on first use.


def test_the_groups_pages_code_runs(pools):
    def run(blocks):
        names = public_names() | {"evaluate": lambda: omnidist.dist_sum(-1).item()}
        names["train"] = lambda seed: omnidist.dist_sum(seed + 1).item()
        for block in blocks:
            exec(block, names)
        return names["scores"], names["score"]

    results = pools(3, "shm").run(run, code_in("docs/groups.md"))
    assert results == [([2, 2, 2], score) for score in (-1, 2, 2)]


def test_the_vector_pages_code_runs():
    from stable_baselines3.common.env_util import make_vec_env

    names = {"make_env": lambda: gymnasium.make("CartPole-v1"), "make_vec_env": make_vec_env}
    for block in code_in("docs/vector.md"):
        exec(block, names)
        with contextlib.closing(names["envs"]) as envs:
            envs.reset()
            assert envs.num_envs == 32


def test_the_mpi_pages_code_runs(pools):
    def run(block):
        exec(block, names := {"get_rank": omnidist.get_rank})
        return names["total"]

    assert pools(3, "shm").run(run, *code_in("docs/mpi.md")) == [3] * 3


def test_the_messages_pages_code_runs(pool):
    def run(blocks):
        versions = []
        names = public_names() | {"updates": 6, "evaluate": lambda: -omnidist.get_rank()}
        names["make_policy"] = lambda: torch.nn.Linear(1, 1)
        names["collect"] = lambda policy, version: version
        names["learn"] = lambda policy, version: versions.append(version)
        for block in blocks:
            exec(block, names)
        return versions, names.get("scores")

    versions, scores = pool.run(run, code_in("docs/messages.md"))[0]
    assert len(versions) == 6 and all(seen <= update for update, seen in enumerate(versions))
    assert scores == {rank: -rank for rank in range(1, pool.size)}


def failures_in_docstrings(module_name):
    names = {**public_names(), "torch": torch}
    module, runner = importlib.import_module(module_name), doctest.DocTestRunner(verbose=False)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        # `doctest.testmod` would pass over whatever gives `omnidist` as its module.
        for name in re.findall(r"(?m)^(?:def|class) (\w+)", inspect.getsource(module)):
            finder, known = doctest.DocTestFinder(), names | vars(module)
            for example in finder.find(getattr(module, name), name, False, known):
                runner.run(example)
    assert runner.tries >= inspect.getsource(module).count("    >>> ")
    return output.getvalue()


@pytest.mark.parametrize(
    "path", [path for path in SOURCES if "    >>> " in read(path)], ids=lambda path: path.stem
)
def test_docstring_examples(pools, path):
    name = ".".join(path.relative_to(REPOSITORY).with_suffix("").parts)
    if name == "omnidist.testing":  # It starts its own ranks.
        assert failures_in_docstrings(name) == ""
    else:
        assert pools(2, "shm").run(failures_in_docstrings, name) == ["", ""]


def test_the_reference_is_up_to_date():
    assert read(reference.PAGE) == reference.render(), "run `make docs`"


def test_no_page_but_the_reference_lists_signatures():
    for page in ("api", "rl", "checkpoints", "launching", "groups", "messages"):
        assert re.findall(r"^\| `\w+\(\w.*", read(f"docs/{page}.md"), re.MULTILINE) == [], page


def test_every_public_name_and_setting_is_explained():
    pages = [page for page in PAGES if page.parent.name == "docs"]
    text = "".join(read(page) for page in pages if page.stem not in NOT_THE_MANUAL)
    assert [name for name in omnidist.__all__ if not re.search(rf"`{name}\b", text)] == []
    settings = set(re.findall(r"\bOMNIDIST_[A-Z_]+", "".join(map(read, SOURCES))))
    table = section("docs/api.md", "Settings")
    assert settings == set(re.findall(r"(?m)^\| `(OMNIDIST_\w+)`", table))
    names = public_names() | vars(omnidist)
    public = {name for name, item in names.items() if not inspect.ismodule(item)}
    assert {name for name in public if name[0] != "_"} == {*omnidist.__all__, "Profile", "Row"}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
