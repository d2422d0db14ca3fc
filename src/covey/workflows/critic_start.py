"""Finding the saved critic that `critic.start` names."""

from pathlib import Path

from covey.config import Config
from covey.errors import InputError
from covey.learner.config import CRITIC, tensor_files
from covey.model.source import ModelInfo
from covey.run.checksums import damage
from covey.run.inputs import RunInputs
from covey.run.reader import load_run
from covey.run.writer import holds_a_run


def saved_critic(config: Config) -> Path | None:
    """The checkpoint itself, or a run's newest. None if the critic is new, or there is none."""
    if config.critic.start is None or not config.algorithm.needs("values"):
        return None
    given = Path(config.critic.start)
    folder = given.parent.parent if given.parent.name == "checkpoints" else given
    if not holds_a_run(folder):
        raise InputError(f"critic.start: {given} is neither a run's folder nor one of its checkpoints")
    run = load_run(folder)
    checkpoint = next(reversed(run.checkpoints.values()), None) if folder == given else given
    if checkpoint is None or not tensor_files(checkpoint, CRITIC):
        raise InputError(f"critic.start: {given} holds no saved critic")
    if fault := damage(checkpoint, f"{CRITIC}."):
        raise InputError(f"critic.start: {checkpoint} is damaged: {fault}")
    theirs = run.config["critic"].get("lora_rank", run.config["model"]["lora_rank"])
    if theirs != (config.model.lora_rank if config.critic.lora_rank is None else config.critic.lora_rank):
        raise InputError(f"critic.lora_rank: the critic in {given} has {theirs}; set that to start from it")
    return checkpoint


def refuse_other_critic_base(config: Config, source: ModelInfo) -> None:
    """A critic that is an adapter gives its values only on the weights that it was trained on."""
    rank = config.model.lora_rank if config.critic.lora_rank is None else config.critic.lora_rank
    if not rank or (checkpoint := saved_critic(config)) is None:
        return
    inputs = RunInputs.of(load_run(checkpoint.parent.parent).info)
    if inputs is not None and inputs.model["base"] != source.identities()["base"]:
        raise InputError(
            f"critic.start: the critic in {checkpoint} is an adapter on other weights than those in {source.base}; "
            f"start from the model that its run began with, or leave critic.start out"
        )
