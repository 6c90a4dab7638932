"""Imports between packages go only down the layers, and there is no import cycle."""

import ast
import graphlib

from support.jobs import REPOSITORY

PACKAGE = REPOSITORY / "omnidist"

# The top layer comes first. A module imports from its own package and from lower layers.
LAYERS = [
    "__main__",
    "self_check compat",
    "__init__ testing",
    "torch_api",
    "checkpoint vector",
    "rl",
    "launcher ops",
    "arrays",
    "calls",
    "runtime",
    "control",
    "transport",
    "native",
    "cluster",
    "system",
    "errors old_pickles",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(source):
    """Yield the omnidist modules that `source` imports, including those inside functions."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    for top, _, name in (name.partition(".") for name in names):
        if top == "omnidist":
            while name and name not in MODULES and f"{name}.__init__" not in MODULES:
                name = name.rpartition(".")[0]
            yield name or "__init__"


def upward(module, source):
    own = module.partition(".")[0]
    others = {name.partition(".")[0] for name in imports_of(source)} - {own}
    return sorted(name for name in others if DEPTH[name] <= DEPTH[own])


def test_every_module_has_a_layer():
    assert {module.partition(".")[0] for module in MODULES} == set(DEPTH)


def test_imports_run_downwards():
    found = {name: upward(name, path.read_text("utf-8")) for name, path in MODULES.items()}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


def test_there_is_no_import_cycle_within_a_package():
    graph = {name: set(imports_of(path.read_text("utf-8"))) for name, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_every_form_of_upward_import_is_noticed():
    for source, culprit in [
        ("import omnidist", "__init__"),
        ("from omnidist import fork", "__init__"),
        ("from omnidist import runtime", "runtime"),
        ("def late():\n    from omnidist.rl.metrics import Summary", "rl"),
        ("import omnidist.calls.call", "calls"),
    ]:
        assert upward("transport.spans", source) == [culprit]
