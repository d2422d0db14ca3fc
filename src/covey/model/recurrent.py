"""Forward passes for recurrent layers: Gated DeltaNet, Mamba2 and short convolutions.

transformers' own passes would run along the flat row, from one sequence into the next. These hand the convolution and
the recurrence to a `Layout`, which knows what precedes each token. A family's file names the pass for its classes.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from covey.kernels.interface import Recurrence, widened
from covey.model.attention import Layout
from covey.model.families import all_families

_UNIT_EPS = 1e-6  # that DeltaNet adds to the squared length of a query or a key


class RecurrentSize(NamedTuple):
    """How many numbers a model's recurrent layers hold in all."""

    windows: int
    """Inputs that the convolutions remember, per sequence."""
    states: int
    """Entries of the recurrences' matrices, per sequence. They are in float32 at least."""
    activations: int
    """What the fast path keeps for the backward pass, per token."""
    scratch: int
    """What one layer holds during its own backward pass, per token, in float32."""


def use_recurrent_layouts(model: nn.Module, precision: torch.dtype) -> None:
    """Make the model's recurrent layers take a `layout`."""
    for module, kind in _recurrent_layers(model):
        module.forward = partial(_forward, _PASSES[kind], module)
    for module in model.modules() if precision.itemsize < 4 else ():
        if type(module).__name__ == "NemotronHBlock":  # it casts its input to the type of its norm's weight
            norm: Any = module.norm
            norm.forward = partial(_in_precision, norm.forward, precision)


def has_adapted_convolution(model: nn.Module) -> bool:
    """Whether an adapter wraps a convolution. These passes read its weight, and would miss the adapter."""
    return any(type(_convolution_of(module)) is not nn.Conv1d for module, _ in _recurrent_layers(model))


def remembers_padding(model: nn.Module) -> bool:
    """Whether padding on the left changes the results of transformers' own recurrent layers, in any family.

    They zero a padding token before their input projection, so its bias would still reach the convolution.
    """
    mixers = (module for module in model.modules() if any(isinstance(each, nn.Conv1d) for each in module.children()))
    return any(getattr(getattr(mixer, "in_proj", None), "bias", None) is not None for mixer in mixers)


def recurrent_size(model: nn.Module) -> RecurrentSize:
    windows = states = activations = scratch = 0
    for module, kind in _recurrent_layers(model):
        channels, _, width = _convolution_of(module).weight.shape
        windows += channels * (width - 1)
        if kind == "short_convolution":
            activations += 6 * channels
            continue
        values = module.intermediate_size if kind == "mamba2" else module.value_dim
        state = values * (module.ssm_state_size if kind == "mamba2" else module.head_k_dim)
        states, activations = states + state, activations + channels + 2 * values
        scratch = max(scratch, 8 * channels + state // 10)  # as measured at the sizes of Qwen3.5 and Nemotron-H
    return RecurrentSize(windows, states, activations, scratch)


def _recurrent_layers(model: nn.Module) -> list[tuple[Any, str]]:
    kinds = {name: kind for family in all_families() for name, kind in family.recurrent}
    # FSDP gives a module a class of its own, derived from the original.
    return [
        (module, kinds[base.__name__])
        for module in model.modules()
        for base in type(module).__mro__
        if base.__name__ in kinds
    ]


def _convolution_of(module: Any) -> Any:
    return module.conv1d if hasattr(module, "conv1d") else module.conv


def _forward(compute: Callable[..., Tensor], module: Any, hidden_states: Tensor, *, layout: Layout, **_: Any) -> Tensor:
    return compute(module, hidden_states.squeeze(0), layout)[None]


def _in_precision(forward: Callable[[Tensor], Tensor], precision: torch.dtype, x: Tensor) -> Tensor:
    return forward(x).to(precision)


def _short_convolution(module: Any, x: Tensor, layout: Layout) -> Tensor:
    input_gate, output_gate, x = module.in_proj(x).chunk(3, -1)
    return module.out_proj(output_gate * _convolve(module, input_gate * x, layout))


def _mamba2(module: Any, x: Tensor, layout: Layout) -> Tensor:
    gate, mixed, step = module.in_proj(x).split([module.intermediate_size, module.conv_dim, module.num_heads], -1)
    return module.out_proj(_recomputed(partial(_state_space, module, layout), mixed, step, gate))


def _delta_net(module: Any, x: Tensor, layout: Layout) -> Tensor:
    inputs = module.in_proj_qkv(x), module.in_proj_a(x), module.in_proj_b(x).sigmoid(), module.in_proj_z(x)
    return module.out_proj(_recomputed(partial(_delta_rule, module, module.norm, layout), *inputs))


def _interleaved_delta_net(module: Any, x: Tensor, layout: Layout) -> Tensor:
    """Qwen3-Next's two projections give all their outputs for one key head, and then for the next."""
    values = module.value_dim // module.num_k_heads
    by_head = module.in_proj_qkvz(x).unflatten(1, (module.num_k_heads, -1))
    *parts, gate = (each.flatten(1) for each in by_head.split([module.head_k_dim] * 2 + [values] * 2, -1))
    beta, step = (each.flatten(1) for each in module.in_proj_ba(x).unflatten(1, (module.num_k_heads, 2, -1)).unbind(2))
    inputs = torch.cat(parts, -1), step, beta.sigmoid(), gate
    return module.out_proj(_recomputed(partial(_delta_rule, module, module.norm, layout), *inputs))


def _separate_delta_net(module: Any, x: Tensor, layout: Layout) -> Tensor:
    """OLMo has a projection for each input, and may let β reach 2, which reflects the state."""
    mixed = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1)
    beta = module.b_proj(x).sigmoid() * (2 if module.allow_neg_eigval else 1)
    inputs = mixed, module.a_proj(x), beta, module.g_proj(x)
    return module.o_proj(_recomputed(partial(_delta_rule, module, module.o_norm, layout), *inputs))


def _recomputed(compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Keep only the inputs for the backward pass. What lies between a layer's projections is many times as large."""
    if not torch.is_grad_enabled():
        return compute(*inputs)
    return checkpoint(compute, *inputs, use_reentrant=False, preserve_rng_state=False)


def _state_space(module: Any, layout: Layout, mixed: Tensor, step: Tensor, gate: Tensor) -> Tensor:
    """Mamba2 is linear attention with a decay: C is the query, B the key, and the input times its step the value."""
    mixed = _activation(module.activation)(_convolve(module, mixed, layout))
    value, key, query = mixed.split([module.intermediate_size, *[module.n_groups * module.ssm_state_size] * 2], -1)
    query, key = (each.unflatten(1, (module.n_groups, -1)) for each in (query, key))
    value = value.unflatten(1, (module.num_heads, -1))
    step = functional.softplus(widened(step) + module.dt_bias).clamp(*module.time_step_limit)
    inputs = Recurrence(query, key, value * step[..., None], -widened(module.A_log).exp() * step)
    output = torch.addcmul(layout.recur(module.layer_idx, inputs), value, module.D[:, None])
    return module.norm(output.flatten(1), gate).to(gate.dtype)


def _delta_rule(
    module: Any, norm: nn.Module, layout: Layout, mixed: Tensor, step: Tensor, beta: Tensor, gate: Tensor
) -> Tensor:
    """`mixed` holds the queries, keys and values side by side, before their convolution."""
    mixed = _activation(module.activation)(_convolve(module, mixed, layout))
    both, value = mixed.split([2 * module.key_dim, module.value_dim], -1)
    both = widened(both).unflatten(1, (2, module.num_k_heads, -1))
    query, key = (both * (both.square().sum(-1, keepdim=True) + _UNIT_EPS).rsqrt()).unbind(1)
    log_decay = -widened(module.A_log).exp() * functional.softplus(widened(step) + module.dt_bias)
    value = value.unflatten(1, (module.num_v_heads, -1))
    output = layout.recur(module.layer_idx, Recurrence(query * module.head_k_dim**-0.5, key, value, log_decay, beta))
    return norm(output, gate.view_as(output)).flatten(1)


def _convolve(module: Any, x: Tensor, layout: Layout) -> Tensor:
    convolution = _convolution_of(module)
    return layout.convolve(module.layer_idx, x, convolution.weight[:, 0], convolution.bias)


@cache
def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return ACT2FN[name]


_PASSES = {
    "short_convolution": _short_convolution,
    "mamba2": _mamba2,
    "delta_net": _delta_net,
    "interleaved_delta_net": _interleaved_delta_net,
    "separate_delta_net": _separate_delta_net,
}
