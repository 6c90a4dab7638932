"""Ends jobs at random moments, and checks for hangs, wrong values, lost checkpoints and leftovers.

    make chaos                          # 100 trials of --resuming, and 200 of each other kind
    make chaos FLAGS="--messages 20"    # only the kinds that are named

There are six kinds of trial. --faults kills or stops a random rank. --signals sends Ctrl-C,
SIGTERM to the parent, or SIGTERM to every process, in a job that saves checkpoints and has vector
environments. --clean lets a job end on a collective, and it must exit silently with status 0.
--messages kills a sender or a publisher in mid-write, or one of the ranks that read.
--vectors makes a parallel vector's environments raise, crash or hang, and kills its workers.
--resuming kills a job that uses `resumable`, which must end with the bits of an undisturbed one.
At the end it prints how long the jobs took to notice a kill, and to end.
"""

import argparse
import collections
import contextlib
import functools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import omnidist
from omnidist.checkpoint import archive
from omnidist.checkpoint.codec import decode
from omnidist.checkpoint.torch_io import tree_from_bytes
from stress.chaos_messages import WAYS, Progress
from stress.chaos_resuming import resuming_trial
from stress.chaos_vectors import vector_trial
from support.jobs import TESTS, Jobs, find_rank, wait_until

TIMEOUT = 5

# Seconds from a SIGKILL to the job's end, and to each other rank's first `PeerLostError`.
DELAYS = collections.defaultdict(list)
NOTE_LOSS = """
def note_loss(error, text):
    with open(f"{sys.argv[1]}/lost-{everyone().rank}", "a") as file:
        print(time.monotonic(), file=file)
PeerLostError.__init__ = note_loss
"""

RANK = f"""{NOTE_LOSS}
sys.path.insert(0, {str(TESTS)!r})
from stress.soak import soak
fork(world_size())
open(f"{{sys.argv[1]}}/ready-{{get_rank()}}", "w").close()
soak(int(sys.argv[2]), int(sys.argv[3]))
all_gather_object(torch.ones(3))
"""

MESSAGES = f"""{NOTE_LOSS}
sys.path.insert(0, {str(TESTS)!r})
from stress.chaos_messages import take_part
fork(world_size())
take_part(sys.argv[1], sys.argv[2], int(sys.argv[3]))
"""

# Every element of a checkpoint is its step, so a mixture of two would show.
TRAINING = """
import gymnasium
folder, asks = sys.argv[1], sys.argv[2] == "True"
fork(world_size())
envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async")
envs.reset(seed=get_rank())
policy, step = torch.nn.Linear(4, 512), 0
def save(name):
    save_checkpoint(f"{folder}/{name}", torch.full([50_000], step), torch.full([999], get_rank()))
try:
    while not (asks and should_stop()):
        for _ in range(5):
            observations = envs.step(envs.action_space.sample())[0]
        policy(torch.tensor(observations)).sum().backward()
        avg_grads(policy)
        step += 1
        if step % 3 == 1:
            save("regular.pt")
            with open(f"{folder}/ready-{get_rank()}", "ab", buffering=0) as file:
                file.write(b"%d " % step)
finally:
    save("last.pt")
"""


@contextlib.contextmanager
def running(folder, size, script, arguments, env):
    """Yield the job's parent, which is a fork of this process."""
    jobs = Jobs(folder)
    parent = psutil.Process(os.fork() or be_parent(jobs, size, script, arguments, env))
    try:
        yield parent
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent.kill()
        jobs.check_nothing_is_left()


def be_parent(jobs, size, script, arguments, env):
    status = 70
    try:
        os.dup2(os.open(jobs.folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        os.environ.update(env, TEST_JOB=str(jobs.folder))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        tempfile.tempdir = str(jobs.temporary)
        omnidist.fork(size, manual_args=[jobs.folder / jobs.write(script), *map(str, arguments)])
        status = 0
    except SystemExit as end:
        status = end.code
    finally:
        os._exit(status)


def wait_for_end(parent, folder, killed_during, bystanders=()):
    """Return the job's status. If a rank has just been killed, record the delays by that phase.

    The `bystanders` make no call that involves the killed rank, so they learn of it from another.
    """
    start = time.monotonic()
    status = parent.wait(120)
    if killed_during:
        DELAYS[killed_during, "the job's end"].append(time.monotonic() - start)
        for path in folder.glob("lost-*"):
            who = "a bystander" if int(path.name.removeprefix("lost-")) in bystanders else "a peer"
            delay = float(path.read_text().split()[0]) - start
            DELAYS[killed_during, f"{who}'s PeerLostError"].append(delay)
    return status


def trial(folder, seed, faulty=True):
    """Run one job, check how it ends, and return what kind of trial it was."""
    rng = random.Random(seed)
    size, transport = rng.choice((2, 2, 2, 3)), rng.choice(("shm", "gloo"))
    fault = rng.choice((signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP)) if faulty else None
    early, victim = rng.random() < 0.25, rng.randrange(size)
    env = {"OMNIDIST_TRANSPORT": transport}
    if fault == signal.SIGSTOP:
        env["OMNIDIST_TIMEOUT"] = str(TIMEOUT)
    with running(folder, size, RANK, [folder, seed, 10**9 if fault else 20], env) as parent:
        if fault:
            process = find_rank(parent, victim)
            if not early:
                wait_until(lambda: len(list(folder.glob("ready-*"))) == size, 120)
            time.sleep(rng.uniform(0, 3 if early else 0.4))  # Early: while it imports, or joins.
            has_begun = len(list(folder.glob("ready-*"))) == size
            process.send_signal(fault)
        phase = fault == signal.SIGKILL and ("collectives" if has_begun else "start-up")
        status = wait_for_end(parent, folder, phase)
    output = (folder / "output").read_text()
    if fault == signal.SIGKILL:
        right = status == 137 and output.startswith(f"omnidist: rank {victim} was killed")
    elif fault:
        right = status == 1 and (
            early or ("CollectiveTimeout" in output and f"rank {victim} (pid" in output)
        )
    else:
        right = status == 0 and not output
    assert right and "WrongValue" not in output, f"seed {seed}, status {status}:\n{output}"
    return f"{fault.name if fault else 'clean'} on {transport}"


def signal_trial(folder, seed):
    """Signal one training job, check its checkpoints and its end, and return the kind of trial."""
    rng = random.Random(seed)
    size, transport = rng.choice((2, 2, 2, 3)), rng.choice(("shm", "gloo"))
    how = rng.choice(("Ctrl-C", "SIGTERM to the parent", "SIGTERM to all"))
    number = signal.SIGINT if how == "Ctrl-C" else signal.SIGTERM
    early, asks = rng.random() < 0.15, rng.random() < 0.75
    env = {"OMNIDIST_TRANSPORT": transport}
    with running(folder, size, TRAINING, [folder, asks], env) as parent:
        find_rank(parent, size - 1)
        if not early:
            wait_until(lambda: len(list(folder.glob("ready-*"))) == size, 120)
        time.sleep(rng.uniform(0, 4 if early else 0.4))
        had_begun = len(list(folder.glob("ready-*"))) == size
        victims = [parent, *(parent.children(recursive=True) if how.endswith("all") else [])]
        for victim in rng.sample(victims, len(victims)):
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
        status = parent.wait(120)
    output = (folder / "output").read_text()
    details = f"seed {seed}, {how}, status {status}:\n{output}"

    confirmed = [int(step) for path in folder.glob("ready-*") for step in path.read_text().split()]
    for name in "regular.pt", "last.pt":
        is_due = confirmed if name == "regular.pt" else had_begun and (asks or how == "Ctrl-C")
        assert (folder / name).exists() or not is_due, f"{name} is lost; {details}"
        if content := archive.read(str(folder / name)):
            (step,) = content["shared"].unique()
            assert step >= max(confirmed, default=0), f"{name} is stale; {details}"
            own = [
                decode(tree_from_bytes(each))["local"].unique().item() for each in content["ranks"]
            ]
            assert own == list(range(size)), f"{name} is torn; {details}"

    last = output.splitlines()[-1] if output else ""
    if status == 0:
        right = asks and number == signal.SIGTERM and (folder / "last.pt").exists()
    elif status == 128 + number:
        right = last == f"omnidist: got {number.name}; all ranks have been stopped."
    else:
        right = how.endswith("all") and last.startswith("omnidist: this came after SIGTERM")
    assert right and not (had_begun and "killed" in output), details
    return f"{how}, status {status}"


def message_trial(folder, seed):
    """Kill a rank while large values are in flight, check the job, and return the kind of trial."""
    rng = random.Random(seed)
    size, transport = rng.choice((2, 2, 3)), rng.choice(("shm", "shm", "gloo"))
    way, kills_a_writer = rng.choice(WAYS), rng.random() < 0.7
    others = list(range(1, size))
    writers, readers = ([0], others) if way == "publish" else (others, [0])
    victim, progress = (
        rng.choice(writers if kills_a_writer else readers),
        Progress(folder, size, "w+"),
    )
    env = {"OMNIDIST_TRANSPORT": transport}
    with running(folder, size, MESSAGES, [folder, way, victim], env) as parent:
        process = find_rank(parent, victim)
        wait_until(lambda: progress.read[1:].all() or (folder / "output").stat().st_size, 120)
        time.sleep(rng.uniform(0, 0.3))
        end = time.monotonic() + 5
        while kills_a_writer and not progress.is_writing(victim) and time.monotonic() < end:
            time.sleep(1e-4)
        time.sleep(rng.uniform(0, 0.001))
        with contextlib.suppress(psutil.NoSuchProcess):  # The output says why.
            process.kill()
        progress.is_killed[victim] = True
        status = wait_for_end(parent, folder, "messages", bystanders=others if victim else ())
    output = (folder / "output").read_text()
    details = f"seed {seed}, {way} on {transport}, status {status}, {vars(progress)}:\n{output}"
    is_named = status == 137 and f"omnidist: rank {victim} was killed" in output
    assert is_named and "WrongValue" not in output and progress.has_ended.sum() == size - 1, details
    if not kills_a_writer:
        return f"a reader of {way} killed, on {transport}"
    # ZeroMQ sends from the sender's own memory, so what is still there dies with it.
    least = progress.written[victim] if transport == "shm" else 0
    for count in progress.read[readers if way == "publish" else [victim]]:
        assert least <= count <= progress.begun[victim], f"a value is lost, or invented; {details}"
    return f"killed {'inside' if progress.is_writing(victim) else 'outside'} {way}, on {transport}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    clean = functools.partial(trial, faulty=False)
    trials = {"faults": trial, "signals": signal_trial, "clean": clean, "messages": message_trial}
    trials |= {"vectors": vector_trial, "resuming": resuming_trial}
    for name in trials:
        parser.add_argument(f"--{name}", type=int, metavar="TRIALS")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the current job is ended too
    passed = collections.Counter()
    counts = {name: count for name in trials if (count := getattr(options, name)) is not None}
    counts = counts or dict.fromkeys(trials, 200) | {"resuming": 100}
    kinds = [trials[name] for name, count in counts.items() for _ in range(count)]
    for seed, kind in enumerate(kinds, options.seed):
        with tempfile.TemporaryDirectory() as folder:
            passed[kind(Path(folder), seed)] += 1
        print(f"\r{passed.total()} passed", end="", file=sys.stderr, flush=True)
    print("\n" + "\n".join(f"{kind}: {count}" for kind, count in sorted(passed.items())))
    for (phase, what), delays in sorted(DELAYS.items()):
        if delays:
            middle, late, last = np.percentile(delays, [50, 99, 100])
            figures = f"median {middle:.2f} s, 99th percentile {late:.2f} s, at most {last:.2f} s"
            print(f"from SIGKILL during {phase} to {what}, {len(delays)} times: {figures}")


if __name__ == "__main__":
    main()
