"""A short run of each of the soak, chaos and fuzz drivers."""

import json
import sys

from stress import fuzz_checkpoint, soak
from support.jobs import TESTS, importing_from


def test_short_soak(several, request):
    calls = 500 if "gloo" in request.node.name else 5000
    for before, after in several.run(soak.soak, 1, calls):
        assert after.memory - before.memory < 8 * soak.RSS_SLACK  # A short run still fills slots.
        assert after.descriptors <= before.descriptors + 1  # The store may be in use just now.
        assert after.segments == before.segments


def test_short_chaos(jobs):
    flags = [f"--{kind}=1" for kind in ("faults", "clean", "signals", "vectors", "resuming")]
    job = jobs.start([sys.executable, "-m", "stress.chaos", *flags], importing_from(TESTS))
    result = job.finish(170)
    assert result.status == 0 and "5 passed" in result.stderr, result


def test_truncations_and_flipped_bits_give_the_values_or_an_error(jobs):
    job = jobs.start([sys.executable, fuzz_checkpoint.__file__, "--sample", 150])
    (result := job.finish()).succeeded()
    counts = json.loads(result.stdout)
    assert counts["truncations"] == {"an error that says damaged": 150}
    assert sum(counts["flipped bits"].values()) == 300
    assert set(counts["flipped bits"]) == set(fuzz_checkpoint.RIGHT)
