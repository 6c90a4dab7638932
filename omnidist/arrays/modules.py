"""Lists the tensors of a `target`: a module, an optimizer, a tensor, or an iterable of those."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

import torch
from torch import ScriptObject, Tensor
from torch.jit import ScriptModule
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

TargetItem = Module | Optimizer | Tensor
Target = Module | Optimizer | Tensor | Iterable[Any]
NamedTensors = tuple[list[str], list[Tensor]]


def target_items(target: object) -> list[TargetItem]:
    """Return the modules, optimizers and tensors in `target`. A generator is used up by this."""
    if isinstance(target, TargetItem):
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
    return [item for part in target for item in target_items(part)]


def named_parameters(items: list[TargetItem]) -> NamedTensors:
    """Return the parameters' names and tensors, each once, in `Module.parameters()` order."""
    return _collect(items, with_buffers=False)


def named_state(items: list[TargetItem]) -> NamedTensors:
    """Return the names and tensors of parameters and buffers. Raises if one cannot be exchanged."""
    for item in items:
        if isinstance(item, Module) and (name := next(_packed_weights(item), None)):
            raise TypeError(
                f"{name!r} holds quantized weights, which cannot be exchanged. Make the call on "
                "the model before it is quantized; to leave them out, pass its .parameters()."
            )
    names, tensors = _collect(items, with_buffers=True)
    for name, tensor in zip(names, tensors, strict=True):
        if is_lazy(tensor):
            raise ValueError(f"{name} is uninitialised; run the lazy module once first")
        if tensor.is_meta:
            raise TypeError(f"{name} is on the meta device, and has no values")
        if tensor.is_quantized:
            raise TypeError(f"{name} is quantized, and cannot be exchanged")
    return names, tensors


def extra_state(root: Module) -> dict[str, object]:
    """Return the state dict's other entries, such as those that come from `get_extra_state`."""
    found: dict[str, object] = {}
    for name, module in root.named_modules():
        if not isinstance(module, ScriptModule):
            saved: dict[str, object] = {}
            module._save_to_state_dict(saved, "", keep_vars=True)  # type: ignore[no-untyped-call]
            for key, value in saved.items():
                if key not in module._parameters and key not in module._buffers:
                    found[f"{name}.{key}" if name else key] = value
    return found


def optimizer_params(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_param_names(optimizer: Optimizer) -> list[str]:
    """Return the names that the optimizer got from `named_parameters()`, or else numbered ones."""
    names = [repr(name) for g in optimizer.param_groups for name in g.get("param_names", ())]
    count = len(optimizer_params(optimizer))
    return names if len(names) == count else [f"parameter {index}" for index in range(count)]


def digest_order(names: Sequence[str]) -> bytes:
    """Return an 8-byte digest of the names in order, followed by one that ignores their order."""
    texts = ("\n".join(each).encode() for each in (names, sorted(names)))
    return b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts])


def _packed_weights(root: Module) -> Iterator[str]:
    """Yield the names of quantized layers' packed weights, which are not parameters or buffers."""
    for name, module in root.named_modules():
        held: Iterable[tuple[str, Any]] = vars(module).items()
        if isinstance(module, ScriptModule):
            held = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
        for key, value in held:
            if type(value) is ScriptObject and "ParamsBase" in value._type().qualified_name():
                yield f"{name}.{key}" if name else key


def _named_tensors(item: TargetItem, with_buffers: bool) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Optimizer):
        yield from zip(optimizer_param_names(item), optimizer_params(item), strict=True)
    elif isinstance(item, Tensor):
        yield "the tensor", item
    elif with_buffers or type(item).parameters is Module.parameters:
        yield from ((repr(name), tensor) for name, tensor in item.named_parameters())
        if with_buffers:
            yield from ((repr(name), tensor) for name, tensor in item.named_buffers())
    else:  # The module overrides `parameters()`.
        known = {id(tensor): repr(name) for name, tensor in item.named_parameters()}
        yield from ((known.get(id(tensor), "a parameter"), tensor) for tensor in item.parameters())


def _collect(items: list[TargetItem], with_buffers: bool) -> NamedTensors:
    found: dict[int, tuple[str, Tensor]] = {}  # An id is unique only while its tensor lives.
    for index, item in enumerate(items):
        suffix = f" of item {index}" if len(items) > 1 else ""
        for name, tensor in _named_tensors(item, with_buffers):
            found.setdefault(id(tensor), (name + suffix, tensor))
    if not found:
        raise ValueError(
            "target holds no tensors. A generator such as model.parameters() can be read only "
            "once; pass the module itself."
        )
    return [name for name, _ in found.values()], [tensor for _, tensor in found.values()]
