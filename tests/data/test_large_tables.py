"""A large table is checked a column at a time. Reading it row by row is the oracle."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tasks.data_helpers import load, own_reward, user

from covey.data import arrow
from covey.errors import InputError
from covey.tasks.builtin.maths import Gsm8k

ROWS = 1500
UNSAMPLED = 1103
SYSTEM = {"role": "system", "content": "Be brief."}


def question(n):
    return f"What is {n % 1000}?" + " Thänk you." * 40 * (n == UNSAMPLED)


SHAPES = {
    "text": lambda n: {"question": question(n), "problem": question(n), "answer": float(n)},
    "verl": lambda n: {"prompt": [*[SYSTEM][: n % 2], user(question(n))], "reward_model": {"ground_truth": str(n)}},
    "chat": lambda n: {
        "messages": [user(question(n)), *[{"role": "assistant", "content": str(n)}][: n % 3]],
        "answer": n,
    },
    "blocks": lambda n: {"prompt": [user([{"type": "text", "text": question(n)}])], "answer": n},
    "tools": lambda n: {"prompt": f"Call {n}.", "tools": [{"name": question(n), "parameters": {"a": n}}], "answer": n},
    "fields": lambda n: {"prompt": f"Read {n}.", "passage": question(n), "answer": n},
}


@pytest.fixture
def both_ways(tmp_path, monkeypatch):
    def read(rows, large, rewards=None, **task):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=700)
        monkeypatch.setattr(arrow, "LARGE", 0 if large else ROWS)
        return load({"train": tmp_path / "a.parquet", **task}, rewards=rewards)

    return read


@pytest.mark.parametrize(
    ("shape", "task"),
    [
        *((shape, {}) for shape in SHAPES if shape != "fields"),
        ("text", {"name": "gsm8k", "system_prompt": "Think."}),
        ("verl", {"prompt_template": "{prompt} Again: {prompt}"}),
        ("fields", {"prompt_template": "{passage} {prompt}"}),
    ],
)
def test_both_ways_give_the_same_problems(both_ways, shape, task):
    rows = [SHAPES[shape](n) for n in range(ROWS)]
    large, small = both_ways(rows, True, **task), both_ways(rows, False, **task)
    assert large.train_size == small.train_size
    assert large.take(ROWS - 300, 200) == small.take(ROWS - 300, 200)
    assert list(large.tests["test"]) == list(small.tests["test"])
    size = 900 if "Again" in str(task) else 480
    assert [problem.id for problem in large.longer_than(size)] == [f"a.parquet:{UNSAMPLED + 1}"]


@pytest.mark.parametrize(
    ("shape", "change"),
    [
        ("text", {"question": " ", "problem": None}),
        ("text", {"problem": "Another question"}),
        ("text", {"answer": None}),
        ("text", {"answer": float("nan")}),
        ("verl", {"prompt": None}),
        ("verl", {"prompt": []}),
        ("verl", {"prompt": [SYSTEM]}),
        ("verl", {"prompt": [None, user("q")]}),
        ("verl", {"prompt": [user(None), user("q")]}),
        ("verl", {"prompt": [{"role": "human", "content": "q"}]}),
        ("verl", {"reward_model": None}),
        ("verl", {"reward_model": {"ground_truth": ""}}),
        ("chat", {"messages": [user(""), {"role": "assistant", "content": "7"}]}),
    ],
)
def test_a_bad_row_deep_in_a_large_file_is_refused_before_training(both_ways, shape, change):
    rows = [SHAPES[shape](n) | (change if n == UNSAMPLED else {}) for n in range(ROWS)]
    with pytest.raises(InputError, match=f"a.parquet, row {UNSAMPLED + 1}: "):
        both_ways(rows, True, test_size=1)


def test_rows_without_an_answer_are_counted_where_no_reward_needs_one(both_ways):
    rows = [{"prompt": str(n), "answer": n if n % 100 else None} for n in range(ROWS)]
    for large in (True, False):
        assert both_ways(rows, large, rewards=[own_reward]).warnings[0].endswith("15 of 1500 rows have no answer")


def test_a_large_file_is_converted_only_as_it_is_used(both_ways, monkeypatch):
    converted = set()
    monkeypatch.setattr(Gsm8k, "convert", lambda _, row: converted.add(row["answer"]) or {})
    data = both_ways([{"prompt": str(n), "answer": n} for n in range(10_000)], True, name="gsm8k")
    tested = {int(index) for index in data.tests["test"].indices}  # these are checked against training
    assert len(converted - tested) < 1100 and UNSAMPLED not in converted
    assert {problem.answer for problem in data.take(0, 50)} <= converted


def test_a_large_data_set_from_python(monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = [SHAPES["verl"](n) for n in range(ROWS)]
    monkeypatch.setattr(arrow, "LARGE", 0)
    backwards = datasets.Dataset.from_list(rows).select(range(ROWS - 1, -1, -1))
    data = load(data=backwards)
    assert data.take(0, 50) == load(data=rows[::-1]).take(0, 50)
    assert (
        data.fingerprint == load(data=backwards).fingerprint != load(data=backwards.select(range(1, ROWS))).fingerprint
    )
