"""A `target` as a list of tensors: a module, an optimizer, a tensor, or an iterable of those."""

from collections.abc import Iterable, Iterator, Mapping, MappingView, Set
from typing import Any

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
    return _collect((target,) if isinstance(target, Module) else leaves(target), False)


def state(items: list[Leaf]) -> list[Tensor]:
    """Each parameter and buffer once. Raises if one of them has no values to exchange."""
    tensors = _collect(items, True)
    for index, tensor in enumerate(tensors):
        if is_lazy(tensor):
            name = names(items)[index]
            raise ValueError(f"{name} is uninitialised; run the lazy module once first")
        if tensor.is_meta:
            raise TypeError(f"{names(items)[index]} is on the meta device, and has no values")
        if tensor.is_quantized:
            raise TypeError(f"{names(items)[index]} is quantized, and cannot be exchanged")
    return tensors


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


def _collect(items: Iterable[Any], with_buffers: bool) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for leaf in items:
        kind = type(leaf)
        if kind in _PLAIN:
            found[id(leaf)] = leaf
        elif (
            isinstance(leaf, Module)
            and kind.parameters is _PARAMETERS
            and kind.named_parameters is _NAMED_PARAMETERS
            and (not with_buffers or kind.named_buffers is _NAMED_BUFFERS)
        ):
            _walk((leaf,), "_parameters", found, set())
            if with_buffers:
                _walk((leaf,), "_buffers", found, set())
        elif isinstance(leaf, Optimizer):
            found.update(zip(map(id, params := optimized(leaf)), params, strict=True))
        elif isinstance(leaf, Module) and not with_buffers:  # It has a list of its own.
            found.update((id(tensor), tensor) for tensor in leaf.parameters())
        else:
            found.update((id(tensor), tensor) for _, tensor in _members(leaf))
    if not found:
        raise ValueError(
            "target holds no tensors. A generator such as model.parameters() can be read only "
            "once; pass the module itself."
        )
    return [*found.values()]


def _walk(modules: Iterable[Any], table: str, found: dict[int, Tensor], seen: set[int]) -> None:
    """As torch's own walk, which builds a name for everything and costs more than the exchange."""
    for module in modules:
        if module is None:
            continue
        attributes = module.__dict__  # Module.__getattr__ slows down every plain look-up.
        if table in attributes:
            own, children = attributes[table], attributes["_modules"]
        else:  # A traced module keeps them elsewhere.
            own, children = getattr(module, table), module._modules
        if own:
            for tensor in own.values():
                if tensor is not None:
                    found[id(tensor)] = tensor
        if children and id(module) not in seen:
            seen.add(id(module))
            _walk(children.values(), table, found, seen)
