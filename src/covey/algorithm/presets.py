"""The built-in parts by name, and the papers as presets of them."""

from typing import Any

from covey.algorithm import advantages, filters, gae, kl, listwise, objectives, parts, shaping, weights

KINDS: dict[str, type[parts.Part]] = {
    "shaping": parts.Shaping,
    "advantage": parts.Advantage,
    "weights": parts.Weights,
    "objective": parts.Objective,
    "filter": parts.Filter,
    "kl": kl.Kl,
}

PARTS: dict[str, dict[str, type[parts.Part]]] = {
    "shaping": {"overlong": shaping.Overlong},
    "advantage": {
        "grpo": advantages.Grpo,
        "dr-grpo": advantages.DrGrpo,
        "rloo": advantages.Rloo,
        "maxrl": advantages.MaxRl,
        "fixed-temperature": advantages.FixedTemperature,
        "gdpo": advantages.Gdpo,
        "reinforce": advantages.Reinforce,
        "reinforce++": advantages.ReinforcePlusPlus,
        "gae": gae.Gae,
        "evpo": gae.Evpo,
    },
    "weights": {"low-probability": weights.LowProbability, "ppl": weights.Ppl, "dominate": weights.Dominate},
    "objective": {
        "clipped": objectives.Clipped,
        "gspo": objectives.Gspo,
        "cispo": objectives.Cispo,
        "reinforce": objectives.PolicyGradient,
        "lpo-forward": listwise.LpoForward,
        "lpo-reverse": listwise.LpoReverse,
        "lpo-pointwise": listwise.LpoPointwise,
    },
    "filter": {"dynamic": filters.Dynamic},
    "kl": {"k1": kl.K1, "k2": kl.K2, "k3": kl.K3},
}

_DAPO = {
    "shaping": "overlong",
    "advantage": "grpo",
    "objective": {"name": "clipped", "aggregation": "token-mean", "clip_high": 0.28},
    "filter": "dynamic",
}

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {"advantage": "grpo", "objective": "clipped"},
    "dr-grpo": {"advantage": "dr-grpo", "objective": {"name": "clipped", "aggregation": "constant-length"}},
    "rloo": {"advantage": "rloo", "objective": "clipped"},
    "maxrl": {"advantage": "maxrl", "objective": "clipped"},
    "dapo": _DAPO,
    "dapo-reweighted": _DAPO | {"weights": "low-probability"},
    "reinforce++": {"advantage": "reinforce++", "objective": {"name": "clipped", "aggregation": "token-mean"}},
    "gspo": {"advantage": "grpo", "objective": "gspo"},
    "cispo": {"advantage": "grpo", "objective": "cispo"},
    "lpo-forward": {"advantage": "grpo", "objective": "lpo-forward"},
    "lpo-reverse": {"advantage": "grpo", "objective": "lpo-reverse"},
    "gdpo": {"advantage": "gdpo", "objective": "clipped"},
    "ppo": {"advantage": "gae", "objective": {"name": "clipped", "aggregation": "token-mean"}},
    "evpo": {"advantage": "evpo", "objective": {"name": "clipped", "aggregation": "token-mean"}},
}
