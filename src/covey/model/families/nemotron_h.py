"""Nemotron-H, each of whose layers is Mamba2, attention, an MLP or routed experts."""

from covey.model.families.family import Family

FAMILY = Family(
    name="Nemotron-H",
    model_types=("nemotron_h",),
    fast=False,
)
