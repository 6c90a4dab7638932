"""A `target` as a list of tensors: a module, an optimizer, a tensor, or an iterable of those."""

from collections.abc import Iterable, Iterator, Mapping, MappingView, Set
from typing import Any, cast

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

Leaf = Module | Optimizer | Tensor
Target = Module | Optimizer | Tensor | Iterable[Any]

_PARAMETERS, _NAMED_PARAMETERS = Module.parameters, Module.named_parameters
_NAMED_BUFFERS = Module.named_buffers
_PLAIN = {Parameter, Tensor}


def leaves(target: object) -> list[Leaf]:
    """The modules, optimizers and tensors in `target`. It may be a generator: read it only once."""
    if isinstance(target, Leaf):
        return [target]
    if isinstance(target, Set) and not isinstance(target, MappingView):
        raise TypeError("target cannot be a set, whose order differs by rank; use a list")
    if isinstance(target, Mapping):
        raise TypeError("target cannot be a mapping; pass its .values()")
    if not isinstance(target, Iterable) or isinstance(target, str | bytes):
        raise TypeError(
            "target must be a module, an optimizer, a tensor or an iterable of those, "
            f"but it is or holds a {type(target).__name__}"
        )
    items = list(target)
    if set(map(type, items)) <= _PLAIN:  # as from `parameters()`; spares each item the checks above
        return items
    return [leaf for item in items for leaf in leaves(item)]


def parameters(target: object) -> list[Tensor]:
    """Each parameter once, in the order of `Module.parameters()`."""
    found: dict[int, Tensor] = {}
    for leaf in (target,) if isinstance(target, Module) else leaves(target):
        kind: Any = type(leaf)
        if kind in _PLAIN:
            found[id(leaf)] = cast(Tensor, leaf)
        elif not isinstance(leaf, Module):
            _add(optimized(leaf) if isinstance(leaf, Optimizer) else [leaf], found)
        elif not (
            kind.parameters is _PARAMETERS
            and kind.named_parameters is _NAMED_PARAMETERS
            and _walk((leaf,), "_parameters", found, set())
        ):
            _add(leaf.parameters(), found)
    if not found:
        raise _nothing_found()
    return [*found.values()]


def state(items: list[Leaf]) -> list[Tensor]:
    """Each parameter and buffer once. Raises if one of them has no values to exchange."""
    found: dict[int, Tensor] = {}
    for leaf in items:
        kind: Any = type(leaf)
        if not (
            isinstance(leaf, Module)
            and kind.named_parameters is _NAMED_PARAMETERS
            and kind.named_buffers is _NAMED_BUFFERS
            and _walk((leaf,), "_parameters", found, set())
            and _walk((leaf,), "_buffers", found, set())
        ):
            _add((tensor for _, tensor in _members(leaf)), found)
    if not found:
        raise _nothing_found()
    for index, tensor in enumerate(found.values()):
        if is_lazy(tensor):
            name = names(items)[index]
            raise ValueError(f"{name} is uninitialised; run the lazy module once first")
        if tensor.is_meta:
            raise TypeError(f"{names(items)[index]} is on the meta device, and has no values")
        if tensor.is_quantized:
            raise TypeError(f"{names(items)[index]} is quantized, and cannot be exchanged")
    return [*found.values()]


def names(items: list[Leaf]) -> list[str]:
    """Of the tensors in `state(items)`."""
    found: dict[int, tuple[str, Tensor]] = {}  # An id is unique only while its tensor lives.
    for index, leaf in enumerate(items):
        place = f" of item {index}" if len(items) > 1 else ""
        for name, tensor in _members(leaf):
            found.setdefault(id(tensor), (name + place, tensor))
    return [name for name, _ in found.values()]


def optimized(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _members(leaf: Leaf) -> Iterator[tuple[str, Tensor]]:
    if isinstance(leaf, Module):
        yield from ((repr(name), tensor) for name, tensor in leaf.named_parameters())
        yield from ((repr(name), tensor) for name, tensor in leaf.named_buffers())
    elif isinstance(leaf, Optimizer):
        yield from ((f"parameter {i}", tensor) for i, tensor in enumerate(optimized(leaf)))
    else:
        yield "the tensor", leaf


def _add(tensors: Iterable[Tensor], found: dict[int, Tensor]) -> None:
    for tensor in tensors:
        found[id(tensor)] = tensor


def _walk(modules: Iterable[Any], table: str, found: dict[int, Tensor], seen: set[int]) -> bool:
    """As torch's own walk, which builds a name for everything and costs more than the exchange.

    Gives up, with False, at a traced module, which keeps its tensors elsewhere.
    """
    for module in modules:
        if module is None:
            continue
        attributes = module.__dict__  # Module.__getattr__ slows down every plain look-up.
        try:
            own, children = attributes[table], attributes["_modules"]
        except KeyError:
            return False
        if own:
            for tensor in own.values():
                if tensor is not None:
                    found[id(tensor)] = tensor
        if children and id(module) not in seen:
            seen.add(id(module))
            if not _walk(children.values(), table, found, seen):
                return False
    return True


def _nothing_found() -> ValueError:
    return ValueError(
        "target holds no tensors. A generator such as model.parameters() can be read only once; "
        "pass the module itself."
    )
