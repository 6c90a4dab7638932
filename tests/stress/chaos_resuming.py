"""Kills a job that uses `resumable` at random moments, and compares its result with that of a job
that was neither disturbed nor saved."""

import functools
import random
import sys
import tempfile
import time
from pathlib import Path

from support.jobs import TESTS, Jobs, importing_from, wait_until

ROUNDS = 150
SCRIPT = f"""
size, every = json.loads(sys.argv[1])
if fork(size, max_restarts=2):
    sys.exit()
from support.resuming import Training
training, rounds = Training(), range({ROUNDS})
if every != "no checkpoints":
    rounds = omnidist.resumable("c.pt", rounds, training.shared, training.local, every=every)
for number in rounds:
    training.train_one_round()
    open(f"round-{{restart_count()}}-{{number}}", "w").close()
while not os.path.exists("may-end"):  # so that a late kill still finds the job
    time.sleep(0.01)
report(training.digest())
"""


def start(jobs, size, transport, every):
    env = importing_from(TESTS) | {"OMNIDIST_TRANSPORT": transport, "OMP_NUM_THREADS": "1"}
    return jobs.start([sys.executable, jobs.write(SCRIPT), f"[{size}, {every}]"], env)


def finish(jobs, job):
    (jobs.folder / "may-end").touch()
    try:
        return job.finish()
    finally:
        jobs.check_nothing_is_left()


@functools.cache
def undisturbed(size, transport):
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder))
        return finish(jobs, start(jobs, size, transport, '"no checkpoints"')).succeeded()


def latest_round(folder):
    """Return the number of the latest round that the first attempt has finished."""
    return max(int(path.name.removeprefix("round-0-")) for path in folder.glob("round-0-*"))


def resuming_trial(folder, seed):
    """Run one job, check its result, and return what kind of trial it was."""
    rng, jobs = random.Random(seed), Jobs(folder)
    size, transport = rng.choice([(1, "shm"), (2, "shm"), (2, "shm"), (2, "gloo"), (3, "shm")])
    kind = rng.choice(["a rank", "a rank", "a starting rank", "a rank, twice", "the parent"])
    kills = 2 if kind == "a rank, twice" else 1
    # A second kill changes the random streams unless a save lies between the two.
    every = 0 if kills == 2 else rng.choice([0, 0.02, "null"])
    first = rng.randrange(ROUNDS - 10 if kills == 2 else ROUNDS)
    job = start(jobs, size, transport, every)
    for attempt in range(kills):
        victim = job.find_rank(rng.randrange(size), attempt)
        if kind == "a starting rank":
            time.sleep(rng.uniform(0, 2))
        else:
            number = first
            if attempt:
                number = rng.randrange(min(latest_round(folder) + 2, ROUNDS - 1), ROUNDS)
            wait_until((folder / f"round-{attempt}-{number}").exists, 120)
            time.sleep(rng.uniform(0, 0.02))
        (job.process if kind == "the parent" else victim).kill()
    if kind == "the parent":
        job.process.wait()
        wait_until(lambda: not jobs.processes(), 10)
        job = start(jobs, size, transport, every)
    else:
        victim.wait(60)
    result = finish(jobs, job)
    details = f"seed {seed}, {kind} of {size} on {transport}, every={every}: {result}"
    restarts = 0 if kind == "the parent" else kills
    assert result.status == 0 and result.stderr.count("ranks again") == restarts, details
    assert result.reports == undisturbed(size, transport), details
    return f"resumed exactly after a kill of {kind}"
