import pytest

from covey.training.schedule import Schedule


@pytest.mark.parametrize(
    ("steps", "every", "evaluated", "saved"),
    [(7, 3, [3, 6, 7], [3, 6, 7]), (6, 3, [3, 6], [3, 6]), (2, 5, [2], [2]), (4, 0, [], [4])],
)
def test_evaluations_and_checkpoints_fall_on_the_interval_and_the_last_step(steps, every, evaluated, saved):
    schedule, every_step = Schedule(steps=steps, eval_every=every, save_every=every), range(1, steps + 1)
    assert list(filter(schedule.evaluates_at, every_step)) == evaluated
    assert list(filter(schedule.saves_at, every_step)) == saved
    for step in every_step:
        assert schedule.evaluations_from(step) == sum(due >= step for due in evaluated)
