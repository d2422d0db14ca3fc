"""The `[recall]` and `[teacher]` sections."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from covey.learner.config import TrainConfig
from covey.utils.settings import AbsolutePath, Section, SettingError, absolute_if_present

LOCAL_MAX_NEW_TOKENS = 512


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StageConfig(TrainConfig):
    """A supervised stage. It takes the keys of `[train]`, with defaults for SFT."""

    steps: NonNegativeInt = 100
    """The number of steps. 0 skips the stage."""
    examples: PositiveInt = 8
    """The batch size, in examples per step."""
    learning_rate: NonNegativeFloat = 1e-4
    """The peak learning rate, which is higher than for RL."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    keep_checkpoints: PositiveInt = 1
    """The number of newest checkpoints to keep, besides the best."""


class RecallConfig(Section):
    policy: AbsolutePath | None = None
    """A policy document or a rules file."""
    conversations: Annotated[tuple[AbsolutePath, ...], BeforeValidator(_listed)] = ()
    """A file of conversations, or a list of files."""
    tools: AbsolutePath | None = None
    """Tool schemas, for conversations that have none."""
    prepared: AbsolutePath | None = None
    """A folder that `covey recall prepare` wrote, in place of the keys above. That command has more options, and lets
    you inspect the labels first."""
    policy_in_prompt: bool = False
    """Put all the rules in every prompt of the warm start, RL and their evaluation. This gives the baseline to
    compare recall with."""
    rules: StageConfig = Field(default_factory=StageConfig)
    """The first supervised stage, in which the model learns to recite the rules."""
    warm_start: StageConfig = Field(default_factory=StageConfig)
    """The second supervised stage, which trains on the citations, thought and action."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.prepared and (self.policy or self.conversations or self.tools):
            raise SettingError(
                "prepared", "is already prepared, so remove recall.policy, recall.conversations and recall.tools"
            )
        if self.policy and not self.conversations:
            raise SettingError("conversations", "is required with recall.policy")
        if (self.conversations or self.tools) and not self.policy:
            raise SettingError(
                "policy", f"is required with recall.{'conversations' if self.conversations else 'tools'}"
            )
        return self


class TeacherConfig(Section):
    model: Annotated[str, Field(min_length=1)]
    """A Hub name or folder, which runs on Covey's engine. With `url`, the name that the endpoint knows."""
    url: str | None = None
    """An OpenAI-compatible endpoint, as in `http://localhost:8000/v1`. The rules and conversations are sent there."""
    api_key_env: str | None = None
    """The environment variable that holds the key, which is never saved or printed. It has no default, so that no key
    goes to an endpoint unasked."""

    max_new_tokens: PositiveInt | None = None
    """The token limit per reply. By default 512 for a local model, and the server's own for an endpoint. It is sent as
    `max_tokens`, so leave it unset for OpenAI's reasoning models."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. By default 0 (greedy) for a local model, and the server's own for an endpoint."""
    refinements: Annotated[int, Field(ge=0, le=10)] = 2
    """How many times an invalid label is sent back for correction before it is dropped."""
    review: bool = False
    """Have the teacher also review each label that passes the checks. This doubles the requests."""

    concurrency: Annotated[int, Field(ge=1, le=256)] = 8
    """The number of concurrent requests, or a local model's batch size."""
    requests_per_minute: Annotated[float, Field(ge=0.1)] | None = None
    """The rate limit, including retries. Requests are spaced evenly. By default there is no limit."""
    timeout: Annotated[PositiveFloat, Field(le=86_400)] = 120.0
    """The time limit per request to an endpoint, in seconds."""
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    """How many times a failed request to an endpoint is retried."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_folder(cls, table: Any) -> Any:
        is_local = isinstance(table, dict) and "model" in table and table.get("url") is None
        return {**table, "model": absolute_if_present(table["model"])} if is_local else table

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.username or parts.password:
            raise ValueError("contains a password, which would be saved with the settings; use api_key_env")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should start with http:// or https:// and a host, as in http://localhost:8000/v1")
        return url.strip()

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", name):  # a key must not be echoed
            raise ValueError("should be the name of an environment variable, such as OPENAI_API_KEY, and not the key")
        return name

    @model_validator(mode="after")
    def _check_endpoint_settings(self) -> Self:
        for key in ("api_key_env", "requests_per_minute"):
            if self.url is None and getattr(self, key) is not None:
                raise SettingError(key, "applies only to an endpoint; set teacher.url too")
        return self
