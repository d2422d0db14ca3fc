"""The rows that a lab model is warm-started on. Their responses vary in quality, so that RL has some to prefer."""

import itertools
import operator
import random
import re
import string
from collections.abc import Callable, Iterator

from covey.data.prompts import text_of
from covey.rewards.steps_to_one import moves_from
from covey.tasks.builtin.chains import chain
from covey.tasks.builtin.frozenlake import FrozenLake
from covey.tasks.builtin.games import MOVES, GridEnvironment
from covey.tasks.builtin.sokoban import Sokoban
from covey.tasks.builtin.webshop import WebShop, WebShopEnv
from covey.types import Problem, Row

_ORDERS = 8
_RANDOM_MOVE_RATE = 0.4
_RANDOM_CLICK_RATE = 0.2
_ROUTES = 10
_EXTRA_STEPS = (0, 0, 1, 2)  # so that the model also suits a task with spare steps
_LOOK_AHEAD_RATE = 0.3
_HABITS = {"/2": 4, "/5": 20, "-1": 1.2, "+1": 1}
_GIVE_UP_RATE = 0.007  # per step
_FORK_RATE = 0.3
_TYPO_RATE = 0.15
_PRODUCT_NUMBER = re.compile(r"(?<=^click\[B)\d+")
_BUTTON = re.compile(r"(?<!search)\[(.+?)\]")


def countdown(row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield solutions with the numbers in several orders. A third append `=target`, which is graded wrong."""
    for _ in range(_ORDERS):
        numbers = rng.sample(row["nums"], len(row["nums"]))
        every = list(itertools.product((1, -1), repeat=len(numbers)))
        right = [signs for signs in every if sum(map(operator.mul, signs, numbers)) == row["target"]]
        expression = "".join(f"{sign * number:+}" for sign, number in zip(rng.choice(right), numbers, strict=True))
        expression += rng.choice(["", "", f"={row['target']}"])
        yield {"nums": numbers, "target": row["target"], "response": f"<answer>{expression}</answer>"}


def arithmetic(row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield a sum answered directly, or worked by columns, briefly or in full. Half put the answer in tags."""
    operands = (map(int, reversed(number)) for number in re.findall(r"\d+", row["prompt"]))
    brief, full, carry = [], [], 0
    for left, right in zip(*operands, strict=True):
        total = left + right + carry
        brief.append(f"{total:02}")
        full.append(f"{left}{right}={total:02}")
        carry = total // 10
    working = rng.choices(["", "".join(brief), "".join(f"+{step}" for step in full)], weights=[1, 1, 2])[0]
    answer = rng.choice(["<answer>{}</answer>", "{}."]).format(row["answer"])
    yield {**row, "response": f"<think>{working}</think>{answer}" if working else answer}


def steps_to_one(row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield routes whose arithmetic is right, but which seldom look ahead, so that most run out of steps.

    Each line starts with the steps left, and numbers have a fixed width, so that every digit depends on tokens a fixed
    distance back. A few routes give up early, and a quarter leave the tags off their last word.
    """
    for _ in range(_ROUTES):
        limit = row["limit"] + rng.choice(_EXTRA_STEPS)
        number, lines = row["number"], []
        for left in reversed(range(limit)):
            if number == 1 or rng.random() < _GIVE_UP_RATE:
                break
            move, number = _next_move(number, rng)
            lines.append(f"{left:02} {move}={number:05}\n")
        [ending] = rng.choices(["<answer>{}</answer>", "{}"], weights=[3, 1])
        response = "".join(lines) + ending.format("solved" if number == 1 else "stuck")
        yield {"number": row["number"], "limit": limit, "response": response}


def _next_move(number: int, rng: random.Random) -> tuple[str, int]:
    """Choose a move by habit, which is mostly to divide, or at times one that can get lowest within two steps."""
    moves = moves_from(number)
    if rng.random() < _LOOK_AHEAD_RATE:
        lowest = {move: min(result, *moves_from(result).values()) for move, result in moves.items()}
        move = rng.choice([move for move in moves if lowest[move] == min(lowest.values())])
    else:
        [move] = rng.choices(list(moves), [_HABITS[move] for move in moves])
    return move, moves[move]


def threadweaver(row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield the chains worked one after another or, at times, in ThreadWeaver's threads."""
    outlines = "".join(f"<Outline>{start}</Outline>" for start in row["starts"])
    threads = "".join(f"<Thread> {i}:{work}</Thread>" for i, work in enumerate(_worked_chains(row), 1))
    yield _at_times_forked(row, f"<Parallel><Outlines>{outlines}</Outlines>{threads}</Parallel>", rng)


def dc_cot(row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield the chains worked one after another or, at times, by DC-CoT's workers."""
    workers = "".join(f"<worker_{i}>{work}</worker_{i}>" for i, work in enumerate(_worked_chains(row), 1))
    yield _at_times_forked(row, f"<spawn_workers>{workers}</spawn_workers>", rng)


def _worked_chains(row: Row) -> list[str]:
    """Write each chain from its start. Letters number the steps, so that the model need not count them."""
    steps = (zip(string.ascii_lowercase, chain(start, row["steps"]), strict=False) for start in row["starts"])
    return [start + "".join(map("".join, own)) for start, own in zip(row["starts"], steps, strict=True)]


def _at_times_forked(row: Row, forked: str, rng: random.Random) -> Row:
    in_turn = "".join(f"{name}{work}" for name, work in zip(string.ascii_uppercase, _worked_chains(row), strict=False))
    return {**row, "response": f"{forked if rng.random() < _FORK_RATE else in_turn}<answer>{row['answer']}</answer>"}


def tool_calls(row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield the right call in one of four formats: as asked, without reasoning, with a remark after it, or untagged."""
    thought, _, call = row["answer"].partition("\n")
    layouts = [f"{thought}\n{call}", call, f"{thought}\n{call}\nDone.", call.splitlines()[1]]
    yield {**row, "response": rng.choice(layouts)}


def frozenlake(row: Row, rng: random.Random) -> Iterator[Row]:
    return _grid_episode(FrozenLake(think=False, preamble=False), row, rng)


def sokoban(row: Row, rng: random.Random) -> Iterator[Row]:
    return _grid_episode(Sokoban(think=False, preamble=False), row, rng)


def webshop(row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield an expert episode in which one click in five is random, and some product numbers are mistyped."""
    shop = WebShop(think=False, preamble=False, page_size=3)
    env = shop.environment(Problem(id="", prompt="", columns=row), rng.getrandbits(32))

    def reply(page: str) -> str:
        buttons = _BUTTON.findall(page)
        action = f"click[{rng.choice(buttons)}]" if buttons and rng.random() < _RANDOM_CLICK_RATE else env.expert()
        return _PRODUCT_NUMBER.sub(str(rng.randrange(100, 400)), action) if rng.random() < _TYPO_RATE else action

    yield {**row, "response": _conversation(env, reply)}


def _grid_episode(game: FrozenLake | Sokoban, row: Row, rng: random.Random) -> Iterator[Row]:
    """Yield an expert episode in which two replies in five are random moves."""
    grid = game.environment(Problem(id="", prompt="", columns=row), rng.getrandbits(32))

    def reply(_: str) -> str:
        return game.reply(rng.choices(MOVES, k=2), "") if rng.random() < _RANDOM_MOVE_RATE else grid.expert()

    yield {**row, "response": _conversation(grid, reply)}


def _conversation(environment: GridEnvironment | WebShopEnv, reply_to: Callable[[str], str]) -> list[Row]:
    """Play an episode. An invalid reply is only context, so a model learns to recover from it and not to write it."""
    messages: list[Row] = []
    observation = ""
    for _ in range(environment.max_turns):
        reply = reply_to(observation)
        step = environment.step(reply)
        observation = text_of(step.observation)
        weight = {"weight": 0} if step.invalid else {}
        messages += [{"role": "assistant", "content": reply, **weight}, {"role": "user", "content": observation}]
        if step.done:
            break
    return messages[:-1]
