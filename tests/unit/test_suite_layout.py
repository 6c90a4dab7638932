"""The test suite keeps to its own rules: shared code is in support/, and no test imports a test."""

import ast
import re

import pytest

from support.jobs import TESTS

FILES = sorted(TESTS.rglob("*.py"))
# Job scripts are strings, so this reads the text and not the syntax tree.
IMPORT = re.compile(r"(?m)^ *(?:from +([\w.]+) +)?import +(\([^)]*\)|[^#\n]*)")


def imported_test_modules(source):
    """Return the test modules and conftest files that `source` imports, or imports from."""
    names = (
        name for match in IMPORT.findall(source) for name in re.findall(r"\w+", " ".join(match))
    )
    return [name for name in names if name.startswith("test_") or name == "conftest"]


def test_no_file_imports_a_test_module():
    found = {str(path): imported_test_modules(path.read_text("utf-8")) for path in FILES}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import test_a",
        "import os, unit.test_a as a",
        "from test_a import helper",
        "from ranks.ops.test_a import helper",
        "from unit import (\n    helper,\n    test_a,\n)",
        "from .test_a import helper",
        "def late():\n    from conftest import pools",
    ],
)
def test_every_form_of_such_an_import_is_noticed(source):
    assert imported_test_modules(source) in (["test_a"], ["conftest"])


def test_every_file_has_a_docstring():
    assert [path for path in FILES if not ast.get_docstring(ast.parse(path.read_bytes()))] == []
