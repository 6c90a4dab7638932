"""Every public name of a release still exists, and takes the arguments that it took then."""

import ast
import json

import pytest

import released

PROMISES = json.loads(released.NAMES.read_text())
ITEMS = dict(released.public_items())


def parameters_of(arguments):
    """Return the positional names, how many are positional-only, and each name's default."""
    parsed = ast.parse(f"def f{arguments}: pass").body[0].args
    positional = [each.arg for each in parsed.posonlyargs + parsed.args]
    defaults = [None] * (len(positional) - len(parsed.defaults)) + parsed.defaults
    named = dict(zip(positional, defaults, strict=True))
    named |= dict(zip((each.arg for each in parsed.kwonlyargs), parsed.kw_defaults, strict=True))
    named = {name: default and ast.unparse(default) for name, default in named.items()}
    named |= {star: "" for star, rest in [("*", parsed.vararg), ("**", parsed.kwarg)] if rest}
    return positional, len(parsed.posonlyargs), named


def accepts_every_call(new, old):
    (order, unnamed, named), (old_order, old_unnamed, old_named) = map(parameters_of, (new, old))
    return (
        order[: len(old_order)] == old_order
        and unnamed <= old_unnamed
        and old_named.items() <= named.items()
        and all(named[name] is not None for name in named.keys() - old_named.keys())
    )


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("(a, b=1, d=3, *, c=2, e=4)", True),
        ("(a, b=1, c=2)", True),
        ("(a, b=1)", False),
        ("(a, b=0, *, c=2)", False),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(new, fine):
    assert accepts_every_call(new, "(a, b=1, *, c=2)") is fine


def test_every_released_name_takes_its_released_arguments():
    assert sorted(PROMISES) == sorted(ITEMS), "a name is gone, or is new: run tools/released.py"
    for name, promise in PROMISES.items():
        now = released.promise_of(ITEMS[name])
        if "arguments" in promise:
            assert accepts_every_call(now["arguments"], promise["arguments"]), name
        if "bases" in promise:
            assert set(promise["bases"].split()) <= set(now["bases"].split()), name
