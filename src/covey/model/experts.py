"""Routed experts as grouped products, for any of transformers' experts modules, with or without LoRA.

Each token is copied once per expert that it goes to, and those S rows are sorted by expert. Routers keep transformers'
code. The sampler can record their choices and the learner replay them, because a rounding error is enough to change
which experts a token goes to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from covey.kernels import kernels_for
from covey.kernels.interface import Groups, widened
from covey.model.layers import with_recipe
from covey.model.placement import Placement

ROUTE_TYPE = torch.int16
"""The type in which experts' numbers are recorded."""

GroupedProduct = Callable[[Tensor, Groups], Tensor]


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How the expert layers of one forward pass are run."""

    decoding: bool = False
    """Whether it is a decoding pass, which may be recorded as a graph."""
    recorded: list[Tensor] | None = None
    """If given, each layer appends its choices, [T, experts per token]."""
    replayed: Tensor | None = None
    """The choices to impose, [T, expert layers, experts per token]. Where they are −1, the router chooses."""


_ROUTING: ContextVar[Routing | None] = ContextVar("routing", default=None)


@contextmanager
def routed(routing: Routing) -> Iterator[None]:
    """Run the expert layers in this way within the block."""
    token = _ROUTING.set(routing)
    try:
        yield
    finally:
        _ROUTING.reset(token)


def use_grouped_experts(model: nn.Module, placement: Placement) -> None:
    """Give a model's experts and routers the forward passes of this file."""
    for module in model.modules():
        if is_experts(module):
            module.forward = partial(_forward, module)
    for layer, router in enumerate(_routers(model)):
        router.forward = partial(_route, router, layer, placement.low_precision)


def use_replayed_routes(model: nn.Module) -> None:
    """Make a model's routers follow `Routing.replayed`, and leave its experts to transformers."""
    for layer, router in enumerate(_routers(model)):
        router.forward = partial(_route, router, layer, False)


def is_experts(module: Any) -> bool:
    """Return whether the module holds unquantised routed experts, or is an adapter around one that does."""
    base = _base(module)
    return hasattr(base, "has_gate") and type(base).__module__.startswith("transformers.models.")


def is_router(module: Any) -> bool:
    return type(module).__name__.endswith("Router")


def count_routers(model: nn.Module) -> int:
    return len(_routers(model))


def has_grouped_experts(model: nn.Module) -> bool:
    """Return whether every router feeds experts that this file computes exactly."""
    experts = {_base(module) for module in model.modules() if is_experts(module)}
    normed = any(getattr(each, "has_post_expert_norm", False) for each in experts)  # transformers 5.17 has no such kind
    return len(experts) == count_routers(model) and not normed


def weight_names(module: Any) -> tuple[str, str]:
    """Return the names of the experts' first and second weights."""
    return "gate_up_proj" if _base(module).has_gate else "up_proj", "down_proj"


def merged_weight(module: Any, name: str) -> Tensor:
    """Return [E, outputs, inputs]. An adapter is added in float32, so the sum is rounded once."""
    weight = _weight(module, name)
    for down, up, scale in _adapters(module, name):
        weight = torch.baddbmm(widened(weight), widened(up), widened(down), alpha=scale)
    return weight


def run_experts(module: Any, products: Sequence[GroupedProduct], x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Send each token, [T, width], through its `chosen` experts, [T, k], and sum their outputs with these weights."""
    base, routing = _base(module), _ROUTING.get() or Routing()
    if routing.recorded is not None:
        routing.recorded.append(chosen)
    experts, order = chosen.flatten().sort(stable=True)
    every = torch.arange(base.num_experts, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    groups = Groups(experts=experts, ends=ends, capacity=len(x) if routing.decoding else None)
    tokens, places = order // chosen.shape[1], order.argsort().view_as(chosen)
    weights = weights.flatten().index_select(0, order).to(x.dtype)[:, None]

    rows = with_recipe(_Spread.apply(x, tokens, places), lambda: x.index_select(0, tokens))
    inner = products[0](rows, groups)
    if base.has_bias:
        inner = inner + functional.embedding(experts, base.gate_up_proj_bias).to(x.dtype)
    # The weights are applied before the second product, where the rows are narrowest.
    activate = base._apply_gate if base.has_gate else base.act_fn
    active = with_recipe(_Activate.apply(inner, weights, activate), lambda: activate(inner) * weights)
    outputs = products[1](active, groups)
    if base.has_bias:
        outputs = outputs.addcmul(functional.embedding(experts, base.down_proj_bias).to(x.dtype), weights)
    return _Combine.apply(outputs, tokens, places)


def _forward(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return run_experts(module, [partial(_product, module, name) for name in weight_names(module)], x, chosen, weights)


def _product(module: Any, name: str, x: Tensor, groups: Groups) -> Tensor:
    """An adapter stays unmerged, where PEFT would build every expert's whole weight for each pass."""
    result = _GroupedLinear.apply(x, _stored_weight(module, name), _base(module).is_transposed, groups)
    for down, up, scale in _adapters(module, name):
        narrow = _GroupedLinear.apply(x, down, False, groups)
        result = result.add_(_GroupedLinear.apply(narrow, up.contiguous(), False, groups), alpha=scale)
    return result


def _base(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "parameter_name") else module


def _stored_weight(module: Any, name: str) -> Tensor:
    return getattr(_base(module), name)


def _weight(module: Any, name: str) -> Tensor:
    weight = _stored_weight(module, name)
    return weight.mT if _base(module).is_transposed else weight


def _adapters(module: Any, name: str) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Yield A, [E, rank, inputs], B, [E, outputs, rank], and the scale. PEFT wraps the module once per weight."""
    while hasattr(module, "parameter_name"):
        if module.parameter_name == name and not (module.disable_adapters or module.merged):
            for adapter in filter(module.lora_A.__contains__, module.active_adapters):
                down = module.lora_A[adapter].weight.unflatten(0, (module.num_experts, -1))
                up = module.lora_B[adapter].weight.unflatten(1, (-1, module.num_experts)).permute(2, 0, 1)
                yield down, up, module.scaling[adapter]
        module = module.base_layer


def _routers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_router(module)]


def _route(router: Any, layer: int, low_precision: bool, x: Tensor, *args: Any) -> Any:
    """Run a router in float32 at least, with any replayed choices in place of its own."""
    replayed = (_ROUTING.get() or Routing()).replayed
    if replayed is None and not low_precision:
        return type(router).forward(router, x, *args)
    experts = len(getattr(router, "proj", router).weight)
    with _RouterMode(experts, None if replayed is None else replayed[:, layer]):
        return type(router).forward(router, widened(x), *args)


class _RouterMode(TorchFunctionMode):
    """Changes two operators within a router, so that its own code still computes the weights and their gradient.

    A linear layer computes in its input's type, and the top-k over the experts returns the replayed choices.
    """

    def __init__(self, experts: int, replayed: Tensor | None) -> None:
        super().__init__()
        self._experts, self._replayed = experts, replayed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear:
            args = [None if each is None else each.to(args[0].dtype) for each in args]
        result = function(*args, **kwargs or {})
        # A router with groups of experts also takes a top-k within and among those.
        if self._replayed is None or function not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result
        chosen = result.indices.where(self._replayed < 0, self._replayed)
        return type(result)((args[0].gather(1, chosen), chosen))


def _summed(rows: Tensor, places: Tensor) -> Tensor:
    """Sum each token's rows. `index_add_` would do so in an order that differs from run to run on a GPU."""
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


class _Spread(torch.autograd.Function):
    """Copies tokens to their rows. `tokens`, [S], gives each row's token, and `places`, [T, k], each token's rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _summed(grads[0], ctx.places), None, None


class _Combine(torch.autograd.Function):
    """Sums each token's rows, which is the transpose of `_Spread`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.tokens = tokens
        return _summed(rows, places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0].index_select(0, ctx.tokens), None, None


class _Activate(torch.autograd.Function):
    """Computes activate(inner)·weights, and keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inner: Tensor, weights: Tensor, activate: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(inner, weights)
        ctx.activate = activate
        return activate(inner) * weights

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inner, weights = (each.detach().requires_grad_() for each in ctx.saved_tensors)
        with torch.enable_grad():
            active = ctx.activate(inner) * weights
        return *torch.autograd.grad(active, (inner, weights), grads[0]), None


class _GroupedLinear(torch.autograd.Function):
    """A differentiable `grouped_matmul`. A `transposed` weight is [E, inputs, outputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, groups: Groups) -> Tensor:
        ctx.recipe = getattr(x, "recipe", None) if weight.requires_grad else None
        ctx.save_for_backward(x if weight.requires_grad and ctx.recipe is None else None)
        ctx.weight, ctx.transposed, ctx.groups = weight, transposed, groups
        return kernels_for(x.device).grouped_matmul(x, weight.mT if transposed else weight, groups)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight, grad = ctx.saved_tensors, ctx.weight, grads[0].contiguous()
        kernels, grad_x, total = kernels_for(grad.device), None, None
        if ctx.needs_input_grad[0]:
            grad_x = kernels.grouped_matmul(grad, weight if ctx.transposed else weight.mT, ctx.groups)
        if ctx.needs_input_grad[1]:
            x = ctx.recipe() if x is None else x
            total = weight.grad if weight.is_leaf and weight.grad is not None else torch.zeros_like(weight)
            left, right = (x, grad) if ctx.transposed else (grad, x)
            kernels.add_grouped_gradient(total, left, right, ctx.groups)
            if weight.is_leaf:  # going past autograd saves a temporary of the size of all the experts
                weight.grad, total = total, None
        ctx.recipe = None  # it holds activations, which autograd would not free
        return grad_x, total, None, None
