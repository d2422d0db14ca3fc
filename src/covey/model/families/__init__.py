"""The model families that Covey knows. Each file here declares one as `FAMILY`, and loads without PyTorch.

To add a family, copy `qwen3.py` and set the fields that `family.py` describes. Every file here is loaded, so there is
nothing to register. A family's marks for reasoning and tool calls go in `chat_format/formats.py`.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any

from covey.model.families.family import Family

__all__ = ["UNLISTED", "Family", "all_families", "family_of"]

UNLISTED = Family(name="unlisted")


@cache
def all_families() -> tuple[Family, ...]:
    """Return the family of each file in this package."""
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "family")
    return tuple(importlib.import_module(f"{__name__}.{name}").FAMILY for name in names)


def family_of(config: Any) -> Family:
    """Return the family of a transformers config, or `UNLISTED`. A multimodal model falls back on its text model's."""
    by_type = {model_type: family for family in all_families() for model_type in family.model_types}
    return by_type.get(config.model_type) or by_type.get(config.get_text_config().model_type, UNLISTED)
