"""The `[teacher]` config section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from covey.engine.config import server_address
from covey.model.config import ModelConfig
from covey.tasks.config import PromptText
from covey.utils.settings import Section, SettingError, absolute_if_present


class TeacherConfig(Section):
    model: Annotated[str, Field(min_length=1)]
    """A Hub name, a folder, a run or `RUN@STEP`. With `url`, the name under which the server has the model. It must
    have the student's tokenizer."""
    revision: str | None = None
    """A branch or commit on the Hub."""
    quantize: Literal["none", "nf4"] = "none"
    """`"nf4"` stores the teacher's linear layers in 4 bits."""
    temperature: PositiveFloat = 1.0
    """The temperature at which the teacher and the student are compared. A server allows only 1."""
    prompt_template: PromptText | None = None
    """Rewrites the prompt for the teacher alone, as `task.prompt_template` does for both. With `{column}`, it shows
    the teacher something that the student does not see."""

    url: Annotated[str, AfterValidator(server_address)] | None = None
    """The address of a vLLM server that has the teacher. Without one, the teacher is loaded beside the student."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "VLLM_API_KEY"
    """The environment variable that holds the server's key, if it wants one."""
    concurrency: Annotated[PositiveInt, Field(le=512)] = 32
    """The most requests that each process has open on the server."""
    timeout: Annotated[float, Field(gt=0, le=86400)] = 120.0
    """How long the server may be silent before a request is tried again, in seconds."""

    def as_model(self, student: ModelConfig) -> ModelConfig:
        """Return the settings that load a local teacher. It shares the student's device, precision and path."""
        own = {"name": self.model, "revision": self.revision, "quantize": self.quantize}
        shared = student.model_dump(include={"device", "precision", "fast_path", "chat", "chat_template_kwargs"})
        return ModelConfig(**own, **shared)

    @model_validator(mode="before")
    @classmethod
    def _resolve_folder(cls, table: Any) -> Any:
        """A server's name for a model stays as it is written, even if a folder here has that name too."""
        if isinstance(table, dict) and "model" in table and not table.get("url"):
            return table | {"model": absolute_if_present(table["model"])}
        return table

    @model_validator(mode="after")
    def _refuse_what_a_server_cannot_do(self) -> Self:
        if self.url is None:
            return self
        if self.temperature != 1:
            raise SettingError("temperature", "vLLM scores given tokens only at temperature 1; leave this unset")
        if self.revision is not None or self.quantize != "none":
            key = "quantize" if self.revision is None else "revision"
            raise SettingError(key, "is for a teacher that is loaded here; a server takes it as a flag of its own")
        return self
