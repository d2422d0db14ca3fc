"""The engine that suits a policy, or a pair of them."""

from collections.abc import Sequence

from covey.engine.config import EngineConfig, GuideConfig
from covey.engine.guided import Guided
from covey.engine.local import LocalEngine
from covey.engine.plain import PlainEngine
from covey.engine.protocol import Engine
from covey.engine.sampling import Alone, Chooser
from covey.engine.static.engine import StaticEngine, suits_static
from covey.model.copies import sampling_copy
from covey.model.pair import ModelPair
from covey.model.policy import FastPolicy, Policy


def build_engine(
    policy: Policy, config: EngineConfig, context: int | None, vocabulary: int | None = None, apart: bool = False
) -> Engine:
    """With `vocabulary`, only ids below it are drawn. With `apart`, the policy may change or be sharded meanwhile."""
    own = sampling_copy(policy) if apart else policy
    if isinstance(own, FastPolicy) and suits_static(own):
        return StaticEngine([own], Alone(vocabulary), config, context)
    return _build([own], Alone(vocabulary), config, context)


def build_guided_engine(pair: ModelPair, guide: GuideConfig, config: EngineConfig, context: int | None) -> Engine:
    return _build([pair.base, pair.tuned], Guided(guide), config, context)


def _build(policies: Sequence[Policy], choose: Chooser, config: EngineConfig, context: int | None) -> Engine:
    fast = [policy for policy in policies if isinstance(policy, FastPolicy)]
    return LocalEngine(fast, choose, config, context) if fast else PlainEngine(policies, choose, config, context)
