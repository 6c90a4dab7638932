"""Reading the pages of the manual, so that tests can run their code."""

import re

from support.jobs import REPOSITORY


def read(path):
    return (REPOSITORY / path).read_text(encoding="utf-8")


def section(page, heading):
    """Return the text under a second-level heading, with its subsections."""
    [text] = re.findall(rf"(?ms)^## {heading}\n(.*?)(?=^## |\Z)", read(page))
    return text


def code_in(page, heading=None):
    """Return the Python blocks of a page, or of one of its sections."""
    text = section(page, heading) if heading else read(page)
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
