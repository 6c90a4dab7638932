"""Two hosts on one machine: namespaces with their own network, name and /etc/hosts.

One virtual cable joins them. Nothing touches this machine's own network, and the namespaces end
with their last process.
"""

import shutil
import subprocess
import sys

import pytest

NAMES = ["alpha", "beta"]
ADDRESSES = ["10.99.0.1", "10.99.0.2"]
UNSHARE = ["unshare", "--net", "--uts", "--mount"]


class Host:
    def __init__(self, jobs, name):
        self.jobs = jobs
        self.holder = subprocess.Popen(
            [*UNSHARE, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.holder.stdin.write(b".")
        assert self.holder.stdout.read(1) == b"."  # The echo shows that `cat` is in the namespaces.
        self._enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount"]
        self._enter.append(f"--wd={jobs.folder}")
        # As Debian writes it: the host's own name leads to loopback.
        addresses = dict(zip(NAMES, ADDRESSES, strict=True))
        addresses |= {"localhost": "127.0.0.1", name: "127.0.1.1"}
        (jobs.folder / name).write_text("".join(f"{at} {n}\n" for n, at in addresses.items()))
        self.run("mount", "--bind", name, "/etc/hosts")
        self.run("hostname", name)
        self.run("ip", "link", "set", "dev", "lo", "up")

    def run(self, *command):
        subprocess.run([*self._enter, *command], check=True, timeout=30)

    def start(self, script, env):
        return self.jobs.start([*self._enter, sys.executable, script], env)

    def unplug(self):
        self.run("ip", "link", "set", "dev", "cable", "down")


@pytest.fixture
def hosts(jobs):
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        pytest.skip("needs Linux, with iproute2 and util-linux")
    cable = ["ip", "link", "add", "name", "cable", "type", "veth", "peer", "name"]
    trial = subprocess.run([*UNSHARE, *cable, "end"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no right to make network namespaces with veth: {trial.stderr.strip()}")
    pair = [Host(jobs, name) for name in NAMES]
    # Give the first host a first interface that leads nowhere, so that a rank cannot pick the right
    # one by luck.
    pair[0].run("ip", "link", "add", "name", "decoy", "type", "veth", "peer", "name", "decoy2")
    pair[0].run("ip", "address", "add", "10.98.0.1/24", "dev", "decoy")
    pair[0].run("ip", "link", "set", "dev", "decoy", "up")
    pair[0].run(*cable, "cable", "netns", str(pair[1].holder.pid))
    for host, address in zip(pair, ADDRESSES, strict=True):
        host.run("ip", "address", "add", f"{address}/24", "dev", "cable")
        host.run("ip", "link", "set", "dev", "cable", "up")
    yield pair
    for host in pair:
        host.holder.communicate()


def start_ranks(jobs, hosts, layout, body, **env):
    """Start one rank of the script `body` for each entry of `layout`, an index into `hosts`."""
    script = jobs.write(body)
    env |= {"WORLD_SIZE": str(len(layout)), "MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
    return [hosts[at].start(script, env | {"RANK": str(rank)}) for rank, at in enumerate(layout)]


def reports_of(rank):
    result = rank.finish()
    # These hosts have no name server, and torch remarks on that.
    noise = [line for line in result.stderr.splitlines() if "hostname of the client" not in line]
    assert (result.status, noise) == (0, []), result
    return result.reports
