"""Run a PyTorch module once, and write down every function that it calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.trace.batch import variable, zero_samples
from deepity.compiler.trace.elementwise import HIDDEN
from deepity.compiler.trace.tensor import Tensor
from deepity.layers.imported import Call, Weight, evaluated, values_read
from deepity.layers.torch_functions import FUNCTIONS

# These keep the elements in their order, so the shape of the result says all.
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"}
RESHAPES |= {"reshape_as", "contiguous", "clone", "float", "double", "long", "to", "type_as"}
SPLITS = {"chunk", "split", "unbind"}
READ_VALUES = {"bool", "int", "float", "index", "item", "tolist", "numpy", "array", "setitem"}
SYNONYMS = {"radd": "add", "rmul": "mul", "truediv": "div", "rtruediv": "rdiv", "concat": "cat"}
UNUSED_KEYWORDS = {"inplace", "_stacklevel"}


class Recording(TorchFunctionMode):
    """Each call is made on traced arrays too, so that one that cannot be is named as it happens.

    `results` has, for each submodule, the value that each of its calls gave.
    """

    def __init__(self, module: nn.Module, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.values: dict[str, Tensor] = {}
        self.weights: dict[str, Weight] = {}
        self.results: dict[str, list[str]] = {}
        self._module, self._batch = module, len(next(iter(inputs.values())))
        self._names: dict[int, tuple[str, torch.Tensor]] = {}  # which keeps each id in use
        self._within: list[tuple[str, nn.Module]] = []
        for name, x in inputs.items():
            self._name(x, name, placeholder(zero_samples(tuple(x.shape[1:]))))
        keys: dict[torch.Tensor, list[str]] = {}
        for key, x in module.state_dict(keep_vars=True).items():
            keys.setdefault(x, []).append(key)
        for x, (key, *others) in keys.items():
            self.weights[f"/{key}"] = (key, *others), tuple(x.shape), x.requires_grad
            self.values[f"/{key}"] = variable(key, tuple(x.shape))
            if x.is_floating_point():  # counters and indices are constants
                self._names[id(x)] = f"/{key}", x
        for name, part in module.named_modules():
            part.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            part.register_forward_hook(self._leave, with_kwargs=True)

    def batch_name(self, x: Any) -> str | None:
        """Its name, if it is a batch that was computed from the inputs."""
        name, _ = self._names.get(id(x), ("", None))
        return name if name and self.values[name].batched else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, owner = kwargs or {}, self._within[-1][1] if self._within else None
        is_property = func.__name__ == "__get__"
        given = (getattr(func, "__self__", func) if is_property else func).__name__
        function = SYNONYMS.get(given.strip("_"), given.strip("_"))
        if type(owner) is nn.MultiheadAttention or not self._is_read((*args, *kwargs.values())):
            return func(*args, **kwargs)
        if function == "batch_norm" and kwargs.get("training"):
            call = self._call(function, args, kwargs | self._batch_count(owner))
        else:
            call = self._call(function, args, kwargs)  # before any argument is overwritten
        result = func(*args, **kwargs)
        is_in_place = kwargs.get("inplace") or (given.endswith("_") and not given.startswith("_"))
        if is_in_place and self._names.get(id(args[0]), " ")[0] in self.weights:
            raise self._refusal(function, "It changes a weight or a buffer in place.")
        if isinstance(result, torch.Tensor):
            self._add(self._by_shape(call, args[0] if args else None, result), result)
        elif function in SPLITS:
            self._add_pieces(function, result, *args, **kwargs)
        elif function in READ_VALUES or tensors_in(result):
            raise self._refusal(function, "Deepity has no such function on a batch or a weight.")
        return result

    def _by_shape(self, call: Call, x: Any, result: torch.Tensor) -> Call:
        """Sizes that were computed from the batch's are replaced by those of the result."""
        function = call[1]
        if function not in RESHAPES | {"expand", "expand_as"}:
            return call
        if x.is_floating_point() and result.dtype != x.dtype:
            raise self._refusal(function, f"It turns {x.dtype} into {result.dtype}.")
        has_batch = result.shape[:1] == (self._batch,)
        has_batch &= function not in RESHAPES or self.batch_name(x) is not None
        shape = (None, *result.shape[1:]) if has_batch else tuple(result.shape)
        return self._call("reshape" if function in RESHAPES else "expand", (x, shape), {})

    def _add_pieces(self, function: str, pieces: Any, x: Any, *args: Any, **kwargs: Any) -> None:
        given = args[function != "unbind" :]
        axis, start = kwargs.get("dim", given[0] if given else 0) % x.ndim, 0
        for piece in pieces:
            length = 1 if function == "unbind" else piece.shape[axis]
            index = start if function == "unbind" else slice(start, start + length)
            self._add(self._call("getitem", (x, (*[slice(None)] * axis, index)), {}), piece)
            start += length

    def _batch_count(self, owner: nn.Module | None) -> dict[str, Any]:
        if getattr(owner, "momentum", None) is None:
            raise self._refusal("batch_norm", "In training it needs a module with a momentum.")
        name = f"/{self._within[-1][0]}.num_batches_tracked".replace("/.", "/")
        return {"num_batches_tracked": _Named(name)} if name in self.weights else {}

    def _enter(self, name: str, part: nn.Module, _: Any) -> None:
        self._within.append((name, part))

    def _leave(self, part: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        first = result[0] if isinstance(result, tuple) and result else result
        if type(part) is nn.MultiheadAttention:
            given = inspect.signature(part.forward).bind(*args, **kwargs).arguments
            self._add(self._attention(part, **given), first)
        name, _ = self._within.pop()
        if value := self.batch_name(first):
            self.results.setdefault(name, []).append(value)

    def _attention(self, part: nn.MultiheadAttention, query: torch.Tensor, **given: Any) -> Call:
        mask, tokens = given.get("attn_mask"), query.shape[1]
        later = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
        if mask is not None and mask.is_floating_point():
            later, mask = later * HIDDEN, mask.float().clamp(min=HIDDEN)
        extras = given.get("key_padding_mask") is not None or part.bias_k is not None
        if (
            not (part.batch_first and given["key"] is query and given["value"] is query)
            or (extras or part.add_zero_attn)
            or (mask is not None and not torch.equal(mask, later))
        ):
            reason = "It must be self-attention with batch_first=True, and a causal mask or none."
            raise self._refusal("MultiheadAttention", reason)
        settings = query, part.num_heads, mask is not None, part.dropout * part.training
        return self._call("self_attention", settings, dict(part.named_parameters()))

    def _call(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Trailing Nones are left out, so that the function's own defaults apply."""
        args = list(args)
        while args and args[-1] is None and function != "getitem":
            args.pop()
        if function in ("hardtanh", "leaky_relu", "elu") and isinstance(args[-1], bool):
            args.pop()  # inplace
        chosen = ((k, x) for k, x in kwargs.items() if x is not None and k not in UNUSED_KEYWORDS)
        name = f"{self._within[-1][0] if self._within else ''}:{len(self.calls)}"
        keywords = tuple((key, self._encoded(x)) for key, x in chosen)
        return name, function, tuple(map(self._encoded, args)), keywords

    def _encoded(self, x: Any) -> Any:
        match x:
            case _Named():
                return "value", str(x)
            case torch.Tensor() if id(x) in self._names:
                return "value", self._names[id(x)][0]
            case torch.Tensor():
                x = x.detach().cpu()
                x = x.double().clamp(min=HIDDEN) if x.is_floating_point() else x
                array = x.numpy().copy()
                array.flags.writeable = False
                return array
            case tuple() | list():
                return "tuple", *map(self._encoded, x)
            case slice():
                return "slice", x.start, x.stop, x.step
            case float():
                return max(x, HIDDEN)
        return ("...",) if x is ... else x

    def _add(self, call: Call, result: torch.Tensor) -> None:
        name, function, _, _ = call
        if function not in FUNCTIONS:
            raise self._refusal(function, "Deepity has no such function.")
        try:
            value = evaluated(call, self.values)
        except (IndexError, TypeError, ValueError) as error:
            raise self._refusal(function, str(error)) from error
        if (self._batch,) * value.batched + value.dims != result.shape:
            raise self._refusal(function, "Its result does not keep the batch on the first axis.")
        self.calls.append(call)
        self._name(result, name, value)
        if not torch.is_grad_enabled() and function != "detach" and values_read(call):
            self._add(self._call("detach", (result,), {}), result)

    def _name(self, x: torch.Tensor, name: str, value: Tensor) -> None:
        self._names[id(x)], self.values[name] = (name, x), value

    def _is_read(self, arguments: Any) -> bool:
        return any(id(x) in self._names for x in tensors_in(arguments).values())

    def _refusal(self, function: str, reason: str) -> ValueError:
        name, part = self._within[-1] if self._within else ("", self._module)
        place = f"submodule {name!r}" if name else "the module's own forward"
        return ValueError(f"Cannot import {function} in {place} ({type(part).__name__}). {reason}")


class _Named(str):
    """The name of a value, in place of its tensor."""


def tensors_in(x: Any, name: str = "output") -> dict[str, torch.Tensor]:
    """Those in a tuple are numbered, and those in a dict have their keys."""
    if isinstance(x, Mapping):
        parts = {str(key): item for key, item in x.items()}
    elif isinstance(x, tuple | list):
        parts = {f"{name}{index}": item for index, item in enumerate(x)}
    else:
        return {name: x} if isinstance(x, torch.Tensor) else {}
    return {key: y for within, item in parts.items() for key, y in tensors_in(item, within).items()}
