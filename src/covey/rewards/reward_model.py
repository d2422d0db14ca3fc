"""The `reward-model` reward, which is the output of a sequence classifier."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from covey.chat_format.template import as_plain_text
from covey.errors import InputError
from covey.model.config import DeviceName, ModelConfig, ModelName, PrecisionName
from covey.rewards.base import ModelReward
from covey.rewards.failures import Warn
from covey.rewards.functions import RewardContext, RewardNeeds
from covey.rewards.results import Fault, RewardScores, as_reward
from covey.rewards.transcripts import calls_as_text, episode_of, prompt_of
from covey.types import Problem, Response

if TYPE_CHECKING:
    from covey.model.classifier import Encoding


class RewardModel(ModelReward):
    """The score that a sequence classifier with one label gives to the prompt and the response."""

    model: ModelName
    """The classifier's Hub name or folder. Remote code is never run."""
    revision: str | None = None
    """A branch or commit on the Hub."""
    device: DeviceName = "auto"
    """As `model.device`."""
    precision: PrecisionName = "auto"
    """As `model.precision`."""
    batch_tokens: PositiveInt = 8192
    """The most tokens in one forward pass, including padding."""

    def load(self, label: str, warn: Warn) -> "_Scorer":
        return _Scorer(self, label)


class _Scorer:
    def __init__(self, settings: RewardModel, label: str) -> None:
        from covey.chat_format.renderer import ChatRenderer
        from covey.model.classifier import Classifier
        from covey.model.info import read_model_info

        self._label, self._batch_tokens = label, settings.batch_tokens
        config = ModelConfig(name=settings.model, **settings.model_dump(include={"revision", "device", "precision"}))
        info = read_model_info(config, f"rewards.{label}.model")
        self._classifier, self._renderer = Classifier(config, info), ChatRenderer(config, info)
        self._tokenizer = info.tokenizer
        # RoBERTa and its kin have more position embeddings than positions.
        is_encoder = info.tokenizer.cls_token is not None
        limits = info.context, info.tokenizer.model_max_length if is_encoder else None
        self._context = min(filter(None, limits), default=None)

    def describe(self) -> RewardNeeds:
        return RewardNeeds(whole_batch=True)

    def score(self, responses: Sequence[Response], context: RewardContext) -> RewardScores:
        encoded = list(map(self._encode, responses))
        scores = iter(self._classifier.score([e for e in encoded if not isinstance(e, Fault)], self._batch_tokens))
        values = [each if isinstance(each, Fault) else as_reward(next(scores)) for each in encoded]
        return RewardScores([{self._label: value} for value in values], [{} for _ in values])

    def close(self) -> None:
        """Nothing runs in the background."""

    def _encode(self, response: Response) -> "Encoding | Fault":
        """Nothing is cut to fit, since a policy would learn to put what it likes in the part that is not read."""
        parts = prompt_of(response.problem), episode_of(response)
        prompt, episode = map(self._renderer.without_control_tokens, parts)
        if self._renderer.template.exists:
            whole = Problem(id=response.problem.id, prompt=[*prompt, *episode], tools=response.problem.tools)
            try:
                tokens = self._tokenizer(self._renderer.render_finished(whole), add_special_tokens=False, verbose=False)
            except InputError as error:
                return Fault("unjudgeable", str(error))
        else:  # as a cross-encoder reads a question and its answer
            texts = ([as_plain_text(list(map(calls_as_text, messages)))] for messages in (prompt, episode))
            tokens = {name: rows[0] for name, rows in self._tokenizer(*texts, verbose=False).items()}
        ids = tokens["input_ids"]
        if self._context is not None and len(ids) > self._context:
            return Fault("unjudgeable", f"{len(ids):,} tokens do not fit the model's context of {self._context:,}")
        return tuple(ids), tuple(tokens.get("token_type_ids", ()))
