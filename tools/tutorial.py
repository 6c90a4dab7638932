"""Applies the changes that docs/tutorial.md shows to its script, for the tests and a benchmark."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]


def scripts() -> dict[str, str]:
    """Return the script as it is at first and after each step, by the step's heading."""
    script = (REPOSITORY / "examples" / "plain_ppo.py").read_text(encoding="utf-8")
    page = (REPOSITORY / "docs" / "tutorial.md").read_text(encoding="utf-8")
    found = {"the plain script": script}
    for heading, text in re.findall(r"(?ms)^## (Step [^\n]*)(.*?)(?=^## )", page):
        for diff in re.findall(r"(?ms)^```diff\n(.*?)^```", text):
            old, new = (
                "".join(f"\n{line[1:]}" for line in diff.splitlines() if line[0] != left_out)
                for left_out in "+-"
            )
            if script.count(old) != 1:
                raise ValueError(f"the script must have these lines exactly once:{old}")
            script = script.replace(old, new)
        found[heading] = script
    return found
