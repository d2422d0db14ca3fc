"""Episodes in which the replies are given, in a task that is set up as for a run."""

import json
from contextlib import contextmanager

import runs

import covey
from covey.rollout.client import ExpertBackend
from covey.rollout.episode import run_episodes
from covey.rollout.worker import as_response
from covey.training.setup import set_up


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@contextmanager
def task_of(model, environment, rows=None, task=None, **sections):
    config = covey.Config.read(runs.config(model, task={"environment": environment, **(task or {})}, **sections))
    with set_up(config, training=True, data=rows) as (prepared, _):
        yield prepared


def play(task, *replies, row=0):
    """Return the state and the rewards of one episode."""
    problem = task.data.training["train"][row]
    parse = task.renderer.parser.parse_text
    script = [parse(text, problem.tools, "", number) for number, text in enumerate(replies)]
    [state] = run_episodes([(problem, 0)], task.envs, ExpertBackend({problem.id: script}), task.rollout, 1, None)
    broken = {0: state.fault} if state.fault else {}
    [rewards] = task.grader.grade([as_response(state)], broken=broken, watched=False).rewards
    if state.finished:
        state.finished.release()
    return state, rewards


def observations(state):
    return [message["content"] for turn in state.turns for message in turn.observation]
