"""Spreading a model's weights over the ranks with FSDP2. Each rank holds some of every weight's rows."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from covey.model.activation_checkpointing import repeated_layers
from covey.model.copies import on_the_same_weights
from covey.model.critic import Critic
from covey.model.placement import is_sharded
from covey.model.policy import Policy
from covey.utils.distributed import Ranks

Model = TypeVar("Model", Policy, Critic)


def sharded_copy(model: Model, ranks: Ranks) -> Model:
    """With one rank, the model itself. The copy's gradients are the mean of the ranks'."""
    if ranks.size == 1:
        return model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    twin: Model = on_the_same_weights(model)
    placement = model.placement
    mesh = init_device_mesh(placement.device.type, (ranks.size,))
    mixed = MixedPrecisionPolicy(placement.precision, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in twin.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = False  # a sparse gradient cannot be scattered
    for module in (*reversed(repeated_layers(twin)), twin):  # no more than one layer is ever whole on the device
        placement.settle(module)
        precision = mixed if placement.rounds else MixedPrecisionPolicy()
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
    return twin


def local(tensor: Any) -> Tensor:
    """This rank's rows, as a view."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def own_rows(length: int, ranks: Ranks) -> range:
    """FSDP2 cuts as `torch.chunk` does, so the last ranks may have few rows, or none."""
    each = -(-length // ranks.size)
    return range(length)[ranks.rank * each : (ranks.rank + 1) * each]
