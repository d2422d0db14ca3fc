import asyncio
import sys

import pytest

from covey.rewards.runner import _wait_for
from covey.utils import aio


async def running_loop():
    return asyncio.get_running_loop()


def test_environments_rewards_and_requests_share_one_loop():
    loops = {aio.run(running_loop()), _wait_for(running_loop()), aio.TaskSet().start(running_loop()).result()}
    assert len(loops) == 1


def test_cancelling_a_set_leaves_other_tasks_running():
    tasks, event = aio.TaskSet(), asyncio.Event()
    own, other = tasks.start(event.wait()), aio.start(event.wait())
    tasks.cancel_all()
    aio.run(running_loop()).call_soon_threadsafe(event.set)
    assert other.result(timeout=30) is True
    assert own.cancelled()


def test_the_loop_survives_an_exit_in_a_child_task():
    async def leave():
        sys.exit(3)

    async def parent():
        await asyncio.gather(leave())

    with pytest.raises(RuntimeError, match=r"sys.exit\(3\)"):
        aio.start(parent()).result(timeout=30)
    assert aio.run(asyncio.sleep(0, "alive")) == "alive"


def test_waiting_from_the_loop_is_an_error_and_not_a_deadlock():
    async def nested():
        aio.run(asyncio.sleep(0))

    with pytest.raises(RuntimeError, match="to_thread"):
        aio.start(nested()).result(timeout=30)
