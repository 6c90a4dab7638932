"""Writes docs/reference.md from the public names' signatures and docstrings: `make docs`."""

import importlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = [
    "omnidist",
    "omnidist.vector",
    "omnidist.testing",
    "omnidist.compat.ddp",
    "omnidist.compat.lightning",
    "omnidist.compat.sb3",
    "omnidist.compat.spinup",
]
HEAD = """\
# API reference

Every public name. `make docs` writes this page from the code, and a test fails if it is out of
date. The rules that the calls share are in [api.md](api.md), and the names of
`omnidist.compat.mpi` in [mpi.md](mpi.md#names).
"""


def signature(function: Callable[..., object]) -> str:
    """Return the signature without annotations, whose spelling varies with Python and NumPy."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text = re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", str(inspect.Signature(parameters)))  # enums
    return text.replace("RedOpType.", "ReduceOp.")


def prose(item: Any) -> str:
    """Return the docstring as Markdown, with its sections as lists and its examples as code."""
    paragraphs = []
    for paragraph in inspect.cleandoc(item.__doc__).split("\n\n"):
        if paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        elif re.match(r"\w+:\n", paragraph):
            paragraph = re.sub(r"(?m)^    (\w+):", r"- `\1`:", paragraph.replace("\n", "\n\n", 1))
            paragraph = paragraph.replace("\n        ", "\n  ")
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def entry(name: str, item: Any, first_name: str | None) -> str:
    if not item.__module__.startswith("omnidist"):
        return f"### `{name}`\n\nThat of `{item.__module__}`."
    if first_name:
        return f"### `{name}`\n\nThe same as `{first_name}`."
    if not inspect.isclass(item):
        return f"### `{name}{signature(item)}`\n\n{prose(item)}"
    if issubclass(item, Exception):
        assert item.__base__
        return f"### `{name}`\n\nBase: `{item.__base__.__name__}`. {prose(item)}"
    arguments = signature(item.__init__) if "__init__" in vars(item) else "()"
    if inspect.isabstract(item) or arguments.startswith("(_"):  # Users do not make one themselves.
        arguments = ""
    parts = [f"### `{name}{arguments}`", prose(item)]
    # A class may inherit members from a private class of omnidist's.
    own_bases = [base for base in item.__bases__ if base.__module__.startswith("omnidist.")]
    for key, method in (pair for each in (item, *own_bases) for pair in vars(each).items()):
        if inspect.isfunction(method) and method.__doc__ and not key.startswith("_"):
            parts += [f"#### `.{key}{signature(method)}`", prose(method)]
        elif isinstance(method, property) and method.__doc__:
            parts += [f"#### `.{key}`", prose(method)]
    return "\n\n".join(parts)


def render() -> str:
    parts = [HEAD.rstrip()]
    seen: dict[object, str] = {}
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            item = getattr(module, name)
            parts.append(entry(name, item, seen.get(item)))
            seen.setdefault(item, f"{module.__name__}.{name}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
