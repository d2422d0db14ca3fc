"""What a run would do and what it would cost, found out without making one."""

from typing import Any

from covey.config.schema import Config
from covey.training.dry_run.forecast import DryRun, RunPlan, describe_shortfall
from covey.training.setup import Setup, set_up


def dry_run(config: Config, *, data: Any = None, test: Any = None) -> DryRun:
    """Writes nothing, and loads no weights if they would not fit."""
    with set_up(config, training=True, data=data, test=test) as setup:
        from covey.training.dry_run.measuring import estimate_memory, run_trial

        [first], memory = setup.data.take(0, 1), estimate_memory(setup)
        tokens = setup.renderer.encode(first)
        return DryRun(
            problem_id=first.id,
            prompt=setup.source.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False),
            prompt_tokens=len(tokens),
            plan=_plan(setup),
            memory=memory,
            trial=run_trial(setup) if memory.fits else None,
        )


def warn_of_memory(setup: Setup) -> None:
    """For a real run, before its weights load. It only warns, since responses may stay well short of their limit."""
    from covey.training.dry_run.measuring import estimate_memory

    if not (memory := estimate_memory(setup)).fits:
        setup.progress.warn(describe_shortfall(memory))


def _plan(setup: Setup) -> RunPlan:
    config = setup.config
    steps, every, keep = config.train.steps, config.eval.every, config.algorithm.filter
    return RunPlan(
        steps=steps,
        prompts=config.rollout.prompts,
        group_size=config.rollout.group_size,
        max_new_tokens=config.rollout.max_new_tokens,
        max_turns=setup.max_turns,
        updates=config.train.updates,
        epochs=config.train.epochs,
        problems=setup.data.train_size,
        max_rounds=None if keep is None else keep.max_rounds,
        evaluations=2 + (steps - 1) // every if every else 0,
        test_problems={name: len(problems) for name, problems in setup.data.tests.items()},
        test_samples=config.eval.samples,
    )
