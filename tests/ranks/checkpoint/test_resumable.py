"""`resumable` restores its objects in place, saves at the right times, and refuses bad input."""

import contextlib
import io
import itertools
import math
import random
import re
import shutil
import time
from collections import Counter, defaultdict, deque, namedtuple
from unittest import mock

import numpy as np
import pytest
import torch

import omnidist
from omnidist import OmnidistError, get_rank, resumable
from support.checkpoints import Config, draws, error_of, the_same
from support.jobs import FIXTURES
from support.ranks import bits
from support.resuming import Training, advance, rounds_in, stored_objects, undisturbed


def finish(path, rounds, shared, local=None, **options):
    return list(resumable(path, range(rounds), shared, local, **options))


def test_a_run_in_pieces_has_the_bits_of_an_undisturbed_one(pool, tmp_path):
    def piece(rounds, break_at=None):
        training, done = Training(), []
        with contextlib.redirect_stderr(io.StringIO()) as said:
            for number in resumable(path, range(rounds), training.shared, training.local, every=0):
                training.train_one_round()
                done.append(number)
                if number == break_at:
                    break
        return done, said.getvalue(), training.digest()

    def run():
        return [piece(3), piece(9, break_at=5), piece(12), piece(12), piece(7)], undisturbed(12)

    path = tmp_path / "runs" / "last.pt"
    results = pool.run(run)
    for rank, (pieces, expected) in enumerate(results):
        done, said, digests = zip(*pieces, strict=True)
        assert done == ([0, 1, 2], [3, 4, 5], list(range(5, 12)), [], [])
        assert digests[2:] == (expected,) * 3 and expected not in digests[:2]
        resuming = f"omnidist: resuming from {path} at round {{}}, counted from 0.\n"
        finished = f"omnidist: {path} is finished: its 12 rounds are done.\n"
        of_rank_0 = "", resuming.format(3), resuming.format(5), finished, finished
        assert said == (("",) * 5 if rank else of_rank_0)
    assert list(path.parent.iterdir()) == [path]


def test_another_number_of_ranks_gets_shared_and_keeps_its_local(pools, tmp_path):
    def run(rounds):
        shared, local = {"total": torch.zeros(())}, {"seen": []}
        for number in resumable(tmp_path / "c.pt", range(rounds), shared, local):
            shared["total"] += omnidist.world_size()
            local["seen"].append(number)
        return shared["total"].item(), local["seen"]

    assert pools(2, "shm").run(run, 3) == [(6, [0, 1, 2])] * 2
    with pytest.warns(UserWarning, match="saved at world size 2") as caught:
        assert run(4) == (7, [3])
    assert caught[0].filename == __file__


def saves_during(path, rounds, **options):
    """Return the number of rounds that the file holds in each round, and at the end."""
    loop = resumable(path, rounds, {}, **options)
    return [*(rounds_in(path) if path.exists() else 0 for _ in loop), rounds_in(path)]


def test_it_saves_after_the_first_round_and_the_last_or_after_each(tmp_path):
    assert saves_during(tmp_path / "a.pt", range(5), every=math.inf) == [0, 1, 1, 1, 1, 5]
    assert saves_during(tmp_path / "a.pt", range(8), every=1000) == [5, 6, 6, 8]
    assert saves_during(tmp_path / "b.pt", "abc", every=0) == [0, 1, 2, 3]
    assert finish(tmp_path / "none.pt", 0, {}) == [] and not (tmp_path / "none.pt").exists()


@pytest.mark.parametrize("save_seconds", [0.004, 0.3, 5])
def test_saving_takes_between_1_and_2_percent_of_a_simulated_clock(tmp_path, save_seconds):
    now, saves = [0.0], []

    def save(*_, **__):
        saves.append(now[0])
        now[0] += save_seconds

    with mock.patch.multiple(
        "omnidist.checkpoint.resumable",
        time=mock.Mock(monotonic=lambda: now[0]),
        save_checkpoint=save,
    ):
        for _ in resumable(tmp_path / "c.pt", range(3000), {}):
            now[0] += 2 * save_seconds
    assert 0.01 < len(saves) * save_seconds / now[0] < 0.02


@pytest.mark.parametrize("fast_rank", [0, 1])
def test_all_ranks_save_when_the_clock_of_one_says_so(pair, fast_rank, tmp_path):
    def run():
        clock = itertools.count(step=100).__next__ if get_rank() == fast_rank else time.monotonic
        with mock.patch("omnidist.checkpoint.resumable.time", mock.Mock(monotonic=clock)):
            seen = []
            for _ in resumable(tmp_path / "c.pt", range(4), {}, every=50):
                seen.append(rounds_in(tmp_path / "c.pt") if seen else 0)
        return seen

    assert pair.run(run) == [[0, 1, 2, 3]] * 2


def test_an_exception_saves_nothing(tmp_path):
    counts = {"steps": 0}
    with pytest.raises(ZeroDivisionError):
        for number in resumable(tmp_path / "c.pt", range(5), {"counts": counts}, every=0):
            counts["steps"] += 1
            1 / (number - 3)
    assert omnidist.load_checkpoint(tmp_path / "c.pt")[0]["counts"] == {"steps": 3}


def test_rounds_and_code_before_the_loop_may_draw_random_numbers(tmp_path):
    def run(count, name):
        omnidist.seed_all(0)
        rng, seen = np.random.default_rng(0), []
        rounds = ((random.random(), rng.random()) for _ in range(count))
        loop = resumable(tmp_path / name, rounds, {"rng": rng, "seen": seen})
        loaded = len(seen), draws()  # The objects are restored by now.
        seen.extend((item, draws()) for item in loop)
        return loaded[0], seen

    run(2, "a.pt")
    assert run(5, "a.pt") == (2, run(5, "b.pt")[1])


def test_objects_inside_containers_are_restored_in_place_and_data_is_replaced(tmp_path):
    def make():
        first, table, rng = torch.zeros(2), np.zeros(3), np.random.default_rng(0)
        critics = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        nested = {"critics": [critics], "buffer": {"table": table, "size": 0}, "rngs": [rng]}
        containers = {
            "nested": nested,
            "stack": [first] * 3,
            "frames": deque([first] * 3, maxlen=3),
            "best": dict(critics[0].state_dict()),  # These share the critic's memory, at first.
            "frozen": [np.broadcast_to(1, 2)],
            "expanded": {"h": torch.zeros(1).expand(4)},
            "inference": torch.inference_mode()(torch.zeros)(1),
            "counts": Counter(a=1),
            "lists": defaultdict(list),
        }
        return containers, critics, table, rng

    old, critics, table, rng = make()
    for _ in resumable(tmp_path / "c.pt", [0], old):
        old["best"].update({key: each + 1 for key, each in old["best"].items()})
        old["stack"][1:] = torch.ones(2), torch.ones(5)
        old["frames"].append(torch.ones(2))
        old["nested"]["buffer"]["size"] = rng.integers(1000)
        old["counts"]["a"] += 1
        old["lists"]["k"].append(old["stack"])
        table += 7
    new, new_critics, new_table, new_rng = make()
    assert finish(tmp_path / "c.pt", 1, new) == []

    assert new["nested"]["critics"] == [new_critics] and new["nested"]["rngs"] == [new_rng]
    assert new["nested"]["buffer"]["table"] is new_table and new_table.tolist() == [7] * 3
    assert new["nested"]["buffer"]["size"] == old["nested"]["buffer"]["size"] > 0
    assert bits([each.state_dict() for each in new_critics]) == bits(
        [each.state_dict() for each in critics]
    )
    assert new_rng.random() == rng.random()
    for name in "stack", "best":
        assert bits(new[name]) == bits(old[name])
    assert bits(list(new["frames"])) == bits(list(old["frames"])) and new["frames"].maxlen == 3
    assert new["counts"] == {"a": 2} and new["lists"]["k"][0] is new["stack"]


Transition = namedtuple("Transition", "obs reward")


def test_other_classes_in_a_container_need_allow_pickle(tmp_path):
    def fill(**options):
        replay = deque()
        for number in resumable(tmp_path / "c.pt", range(2), {}, {"replay": replay}, **options):
            replay.append(Transition(number, Config()))
        return replay

    with pytest.raises(TypeError, match=r"local\['replay'\]\[0\] cannot be saved.*allow_pickle"):
        fill()
    assert (
        fill(allow_pickle=True) == fill(allow_pickle=True) == deque([(0, Config()), (1, Config())])
    )
    with pytest.raises(OmnidistError, match="allow_pickle"):
        fill()


class Ring(list):
    position = 0


class Settings(dict):
    __getattr__ = dict.__getitem__
    __reduce_ex__ = lambda self, _: (Settings, (dict(self),))  # noqa: E731


def test_awkward_objects_resume_as_in_an_undisturbed_run(tmp_path):
    def run(name, rounds):
        torch.manual_seed(0)
        lazy, ring, rng = torch.nn.LazyLinear(1), Ring([0, 0]), np.random.default_rng(0)
        optimizer, settings = torch.optim.Adam(lazy.parameters()), Settings(total=0)
        state = {"nets": [Transition(lazy, 0)], "optimizer": optimizer, "ring": ring, "rng": rng}
        loop = resumable(tmp_path / name, range(rounds), state, {"s": settings}, allow_pickle=True)
        for _ in loop:
            state["nets"][0].obs(torch.randn(3)).backward()
            optimizer.step()
            optimizer.zero_grad()
            ring[ring.position % 2] = np.random.default_rng(
                rng.bit_generator._seed_seq.spawn(1)[0]
            ).random()
            ring.position += 1
            settings["total"] += 1
        return bits(lazy.state_dict()), list(ring), ring.position, settings.total

    run("a.pt", 3)
    assert run("a.pt", 6) == run("b.pt", 6)


def test_a_list_may_begin_with_other_data_and_what_has_left_it_is_not_saved(tmp_path):
    def run(lengths):
        episodes = [{"obs": np.ones(length)} for length in lengths]
        for _ in resumable(tmp_path / "c.pt", range(1), {"episodes": episodes}):
            episodes.pop()
        return [len(each["obs"]) for each in episodes]

    assert run([3, 4, 1_000_000]) == run([5, 4]) == [3, 4]
    assert (tmp_path / "c.pt").stat().st_size < 100_000


def test_what_could_not_be_restored_is_refused_at_the_next_save(tmp_path):
    state = {"obs": np.zeros(1), "later": {}}
    with pytest.raises(ValueError, match=r"shared\['obs'\] was assigned after"):
        for _ in resumable(tmp_path / "c.pt", range(2), state):
            state["obs"] = state["obs"] + 1
    with pytest.raises(TypeError, match="SGD must be there when resumable is called"):
        for _ in resumable(tmp_path / "c.pt", range(2), state, allow_pickle=True):
            state["later"]["optimizer"] = torch.optim.SGD([torch.zeros(1)])


def objects(value, **changes):
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, value)
    return {
        "list": [value],
        "tensor": torch.full([2], value),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=value),
        "heads": [torch.nn.Linear(1, 1)],
        "array": np.full(2, value),
        "rng": np.random.default_rng(value),
        "last": torch.nn.Linear(3, 1),
    } | changes


MISFITS = {
    "a new name": (
        "extra",
        list,
        r"has the names \['array', 'extra', .*file has \['array', 'heads'",
    ),
    "a tensor's shape": (
        "tensor",
        lambda: torch.full([1], 1),
        r"shape \(1,\), but .* shape \(2,\)",
    ),
    "an array's dtype": ("array", lambda: np.zeros(2), "float64 .* but the file has .* int64"),
    "another kind": ("list", dict, "is a dict, but the file has a list"),
    "a module's shape": ("last", lambda: torch.nn.Linear(4, 1), "(?s)'last'.*size mismatch"),
    "a module's names": ("last", torch.nn.Tanh, "(?s)'last'.*Unexpected key"),
    "fewer modules": ("heads", list, r"\['heads'\]\[0\] is nothing, but the file has an object"),
    "a generator": ("rng", lambda: np.random.Generator(np.random.SFC64()), "SFC64.*PCG64"),
    "an optimizer": (
        "optimizer",
        lambda: torch.optim.Adam(torch.nn.Linear(2, 2).parameters()),
        r"Adam for the shapes \[\(2, 2\), \(2,\)\], but .* SGD",
    ),
}


@pytest.mark.parametrize("case", MISFITS)
def test_a_misfit_on_one_rank_is_an_error_on_all_and_changes_nothing(pools, case, tmp_path):
    def values(named):
        states = [each.state_dict() for each in (named["model"], named["last"])]
        rest = [named[name] for name in ("tensor", "array")], torch.get_rng_state()
        return bits([states, rest]), repr([named["list"], named["optimizer"]])

    def run(name, make):
        finish(tmp_path / "c.pt", 1, objects(5), objects(6))
        shared, local = objects(1), objects(2, **({name: make()} if get_rank() else {}))
        before = values(shared), values(local)
        error = error_of(resumable, tmp_path / "c.pt", range(2), shared, local)
        assert (values(shared), values(local)) == before
        return error

    name, make, message = MISFITS[case]
    kind, text = the_same(pools(2, "shm").run(run, name, make))
    assert kind is OmnidistError and re.search(message, text), text
    assert text.startswith(f"cannot resume from {tmp_path / 'c.pt'}: on rank 1, local")
    assert rounds_in(tmp_path / "c.pt") == 1


def test_a_misfit_in_a_team_names_the_rank_in_the_world(pools, tmp_path):
    def run():
        world_rank = get_rank()
        with omnidist.split(team := "pair" if world_rank else "single"):
            finish(path := tmp_path / f"{team}.pt", 1, {}, {"x": torch.zeros(1)})
            arguments = path, 2, {}, {"x": torch.zeros(2 if world_rank == 2 else 1)}
            return error_of(finish, *arguments) if world_rank else finish(*arguments)

    single, *pair = pools(3, "shm").run(run)
    kind, text = the_same(pair)
    assert single == [1] and kind is OmnidistError
    assert text.startswith(f"cannot resume from {tmp_path / 'pair.pt'}: on rank 2, local['x']")


def test_an_objects_load_state_dict_may_make_collectives(pools, tmp_path):
    class Pooled:
        def state_dict(self):
            return {"count": get_rank() + 1}

        def load_state_dict(self, state):
            self.total = omnidist.dist_sum(state["count"]).item()

    def run():
        finish(tmp_path / "c.pt", 1, {}, {"pooled": Pooled()})
        finish(tmp_path / "c.pt", 2, {}, {"pooled": (pooled := Pooled())})
        return pooled.total

    assert pools(2, "shm").run(run) == [3, 3]


@pytest.mark.parametrize("shared", [{"policy": 1}, torch.ones(3), None])
def test_a_plain_checkpoint_is_refused_and_kept(tmp_path, shared):
    omnidist.save_checkpoint(path := tmp_path / "c.pt", shared)
    before = path.read_bytes()
    with pytest.raises(OmnidistError, match="resumable did not write it"):
        finish(path, 2, {})
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"shared": {"step": 0}}, TypeError, r"shared\['step'\] is of type int, .* in a dict"),
        ({"shared": {"pair": (1, 2)}}, TypeError, "of type tuple"),
        ({"shared": {"policy": torch.nn.Linear}}, TypeError, "of type type"),
        ({"local": {"rng": random.Random()}}, TypeError, r"local\['rng'\] is of type Random"),
        ({"local": {"x": np.broadcast_to(1, 2)}}, TypeError, "a writable tensor or array"),
        ({"shared": torch.nn.Linear(1, 1)}, TypeError, "shared must be a dict"),
        ({"local": []}, TypeError, "local must be a dict"),
        ({"shared": {1: []}}, TypeError, "1 cannot be a name in shared"),
        ({"shared": {"d": {"seen": [set()]}}}, TypeError, r"\['seen'\]\[0\] is of type set"),
        ({"shared": {"d": [Config()]}, "allow_pickle": True}, TypeError, "of type Config"),
        ({"rounds": 10}, TypeError, r"such as range\(10\), not 10"),
        ({"every": "60"}, TypeError, "every must be a number of seconds"),
        ({"every": -1}, ValueError, "every must be 0 or more"),
        ({"every": math.nan}, ValueError, "every must be 0 or more"),
        ({"path": None}, TypeError, "path must be a string or a Path"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_round(tmp_path, arguments, kind, message):
    with pytest.raises(kind, match=message):
        resumable(**{"path": tmp_path / "c.pt", "rounds": range(3), "shared": {}} | arguments)


def test_a_stored_file_resumes(tmp_path):
    (shared, local), expected = stored_objects(), stored_objects()
    path = shutil.copy(FIXTURES / "resumable_v1.pt", tmp_path)
    for _ in resumable(path, range(5), shared, local):
        advance(shared, local)
    for _ in range(5):
        advance(*expected)
    assert shared["models"][0].weight.item() == expected[0]["models"][0].weight.item() == -8.0625
    assert local["log"] == expected[1]["log"] and local["sums"]["x"].tolist() == [5, 10]
    assert rounds_in(FIXTURES / "resumable_v1.pt") == 3
