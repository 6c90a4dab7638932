"""Checkpoints in whole jobs that are killed, stopped, resumed and restarted."""

import os
import signal
import sys


def test_a_checkpoint_stays_intact_when_its_writer_is_killed_100_times(jobs):
    script = """
        import itertools, random
        torch.set_num_threads(1)
        def save(number):
            save_checkpoint("run/c.pt", torch.full((500_000,), number), local=number)
        save(0)
        number = partials = kills = 0
        while kills < 100 or not partials:
            reader, writer = os.pipe()
            if not (child := os.fork()):
                for number in itertools.count(number + 1):
                    os.write(writer, b".")
                    save(number)
            os.close(writer)
            begun = os.read(reader, 1)
            time.sleep(random.SystemRandom().uniform(0, 0.03))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            with open(reader, "rb") as pipe:
                begun = number + len(begun + pipe.read())
            shared, number = load_checkpoint("run/c.pt")
            assert number in (begun - 1, begun) and (shared == number).all()
            assert len(os.listdir("run")) <= 2
            partials += len(os.listdir("run")) - 1
            kills += 1
        save(0)
        report(os.listdir("run"))
    """
    assert jobs.run(script).succeeded() == [["c.pt"]]


TRAINING = """
    import random
    import gymnasium as gym
    import numpy as np
    if fork(2, max_restarts=int(sys.argv[1] == "resume")):
        sys.exit()

    def train(path, after_epoch):
        env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
        observation, _ = env.reset(seed=seed_all(3))
        policy = torch.nn.Linear(4, 2)
        sync_params(policy)
        optimizer = torch.optim.Adam(policy.parameters(), 0.01)
        first = 0
        if saved := load_checkpoint(path):
            shared, (observation, cart, generator) = saved
            env.unwrapped.state, env.unwrapped.np_random.bit_generator.state = cart, generator
            policy.load_state_dict(shared["policy"])
            optimizer.load_state_dict(shared["optimizer"])
            sync_normalizers(env, shared["normalizers"])
            first = shared["epoch"] + 1
            report(["resumed", first])
        for epoch in range(first, 8):
            loss = 0
            for _ in range(30):
                choice = torch.distributions.Categorical(logits=policy(torch.tensor(observation)))
                action = choice.sample()
                loss += choice.log_prob(action) * random.gauss(0, 1) * np.random.normal()
                observation, _, fell, _, _ = env.step(action.item())
                if fell:
                    observation, _ = env.reset()
            optimizer.zero_grad()
            loss.backward()
            avg_grads(policy)
            optimizer.step()
            shared = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
            shared |= {"normalizers": sync_normalizers(env), "epoch": epoch}
            cart = env.unwrapped
            local = observation, cart.state, cart.np_random.bit_generator.state
            save_checkpoint(path, shared, local)
            after_epoch(epoch)
            if should_stop():
                return
        report([p.detach().numpy().tobytes().hex() for p in policy.parameters()])

    def await_sigterm(epoch):
        if epoch == 2:
            report("waiting")
            while not should_stop():
                time.sleep(0.01)

    def fail_once(epoch):
        if epoch == 5 and get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("the simulator crashed")

    if sys.argv[1] == "stop":
        train("uninterrupted.pt", lambda epoch: None)
        train("run/c.pt", await_sigterm)
    else:
        train("run/c.pt", fail_once)
"""


def test_a_run_that_is_stopped_resumed_and_restarted_equals_an_uninterrupted_one(jobs):
    running = jobs.start_script(TRAINING, "stop")
    parameters, *others = running.wait_for_reports(4)
    assert others == ["waiting", parameters, "waiting"]
    running.process.send_signal(signal.SIGTERM)
    assert len(running.finish().succeeded()) == 4

    result = jobs.start([sys.executable, "train.py", "resume"]).finish()
    assert result.status == 0 and "the simulator crashed" in result.stderr, result
    assert result.reports == [["resumed", 3], ["resumed", 6], parameters] * 2
    assert os.listdir(jobs.folder / "run") == ["c.pt"]


def test_a_second_sigterm_ends_a_lone_process(jobs):
    result = jobs.run(
        """
        should_stop()
        signal.raise_signal(signal.SIGTERM)
        report(should_stop())
        time.sleep(1.1)
        signal.raise_signal(signal.SIGTERM)
        """
    )
    assert (result.status, result.reports) == (-signal.SIGTERM, [True])


def test_a_save_removes_the_temporary_files_of_dead_writers_only(jobs):
    script = """
        import socket
        torch.set_num_threads(1)
        def writer(value, hostname=socket.gethostname(), path="run/c.pt", contained=False):
            "Another job, stopped with its temporary file written. Returns its pid and that file."
            before = set(os.listdir("run"))
            if not (child := os.fork()):
                socket.gethostname = lambda: hostname
                if contained:  # In another PID namespace, with a pid that no process here has.
                    readlink, pid = os.readlink, os.getpid()
                    os.readlink = lambda link: "pid:[1]" if "ns/pid" in link else readlink(link)
                    os.getpid = lambda: pid + 2**22
                signals = iter([signal.SIGSTOP])
                os.fsync = lambda file: signal.raise_signal(next(signals, 0))
                save_checkpoint(path, value)
                os._exit(0)
            assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
            [partial] = set(os.listdir("run")) - before
            return child, partial

        os.mkdir("run")
        writers = {
            "live": writer("live"),
            "live, stopped for long": writer("live, stopped for long"),
            "live elsewhere": writer("live elsewhere", "node7"),
            "live in a container": writer("live in a container", contained=True),
            "dead": writer("dead"),
            "dead, of another file": writer("dead", path="run/epoch-5.pt"),
            "just dead elsewhere": writer("dead", "node7"),
            "dead elsewhere for long": writer("dead", "node7"),
        }
        for name, (child, _) in writers.items():
            if "dead" in name:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        partials = {name: partial for name, (_, partial) in writers.items()}
        partials["the first release's, for long"] = f".omnidist-{'a' * 16}-{'b' * 16}.partial"
        partials["the user's, for long"] = ".omnidist-notes.partial"
        for name, partial in partials.items():
            open(f"run/{partial}", "a").close()
            if "for long" in name:
                os.utime(f"run/{partial}", (time.time() - 4000,) * 2)
        save_checkpoint("run/c.pt", "ours")
        report([name for name, partial in partials.items() if partial in os.listdir("run")])
        for name, (child, _) in writers.items():
            if "live" in name:
                os.kill(child, signal.SIGCONT)
                report([os.waitpid(child, 0)[1], load_checkpoint("run/c.pt")[0]])
    """
    kept, *ends = jobs.run(script).succeeded()
    live = ["live", "live, stopped for long", "live elsewhere", "live in a container"]
    assert kept == [*live, "just dead elsewhere", "the user's, for long"]
    assert ends == [[0, name] for name in live]
