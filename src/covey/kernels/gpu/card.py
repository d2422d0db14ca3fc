"""What a GPU and the software installed for it can do. It is asked once, and the back end decides from the answer."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import torch

_AMPERE = (8, 0)
_LARGEST_FLASH_HEAD = 256


@dataclass(frozen=True, kw_only=True)
class Card:
    """The defaults describe a modest card, for estimates that are made on a machine without one."""

    capability: tuple[int, int] = _AMPERE
    memory: int = 16 * 2**30
    shared_memory: int = 99 * 2**10
    """The most bytes that one block of a kernel may have."""
    has_triton: bool = False

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if not torch.cuda.is_available():
            return cls()
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(
            capability=(properties.major, properties.minor),
            memory=properties.total_memory,
            shared_memory=properties.shared_memory_per_block_optin,
            has_triton=_triton_starts(),
        )

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Return whether this is a 16-bit type that the card multiplies natively, with a result in float32."""
        return dtype == torch.float16 or (dtype == torch.bfloat16 and self.capability >= _AMPERE)

    def has_flash(self, dtype: torch.dtype, head_size: int) -> bool:
        """Return whether flash attention takes heads of this type and size."""
        suits = head_size % 8 == 0 and head_size <= _LARGEST_FLASH_HEAD
        return suits and self.capability >= _AMPERE and self.multiplies(dtype)


def _triton_starts() -> bool:
    """Triton builds its driver on first use, with a C compiler and Python's headers, which many containers lack."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # a missing package, compiler or header each raise another kind
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        warnings.warn(f"The GPU works without Triton's kernels, which is slower ({reason})", stacklevel=1)
        return False
    return True
