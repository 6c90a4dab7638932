"""Records what a release promises: its public names, and their arguments.

    python tools/released.py

Run it when public names are added. It adds them to tests/fixtures/released_names.json, and changes
no entry that is already there.
"""

import importlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reference

NAMES = Path(__file__).parent.parent / "tests" / "fixtures" / "released_names.json"


def public_items() -> Iterator[tuple[str, Any]]:
    """Yield every public name, and every public method and property of omnidist's own classes."""
    for module in map(importlib.import_module, reference.MODULES):
        for name in module.__all__:
            item = getattr(module, name)
            yield f"{module.__name__}:{name}", item
            if inspect.isclass(item) and item.__module__.startswith("omnidist"):
                for key, member in vars(item).items():
                    if key[0] != "_" or key in ("__enter__", "__exit__", "__iter__", "__len__"):
                        yield f"{module.__name__}:{name}.{key}", member


def promise_of(item: Any) -> dict[str, str]:
    """Return what must not change: a callable's arguments, an exception's bases, or nothing."""
    if not getattr(item, "__module__", "").startswith("omnidist") or not callable(item):
        return {}
    if inspect.isclass(item) and issubclass(item, Exception):
        return {"bases": " ".join(base.__name__ for base in item.__mro__[1:-3])}
    promise = {"arguments": reference.signature(item)}
    if promise["arguments"].startswith("(_"):  # Users do not construct this class.
        return {}
    return promise


def main() -> None:
    known = json.loads(NAMES.read_text()) if NAMES.exists() else {}
    names = {name: promise_of(item) for name, item in public_items()} | known
    lines = [f" {json.dumps(name)}: {json.dumps(names[name])}" for name in sorted(names)]
    NAMES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
