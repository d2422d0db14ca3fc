import sys

import pytest
from rewards.grading import column, grade

from covey.errors import InputError
from covey.utils import plugins


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def test_a_reward_with_relative_imports_runs_in_a_worker(write):
    write("my project/common.py", "HUNDREDS = 100")
    write("my project/rewards/__init__.py", "TENS = 20")
    write("my project/rewards/late.py", "ONES = 3")
    file = write(
        "my project/rewards/main.py",
        "from . import TENS\nfrom ..common import HUNDREDS\n"
        "def compute_score(solution_str):\n    from .late import ONES\n    return HUNDREDS + TENS + ONES",
    )
    assert column(grade(file, "a"), "compute_score") == [123]


def test_folders_of_one_name_keep_their_own_modules(write):
    for number in (1, 2):
        write(f"{number}/lib/values.py", f"VALUE = {number}")
        assert plugins.load(write(f"{number}/lib/main.py", "from .values import VALUE") + ":VALUE") == number


def test_a_file_without_relative_imports_does_not_run_its_package(write):
    write("heavy/__init__.py", "raise ImportError('needs a GPU')")
    assert plugins.load(write("heavy/main.py", "VALUE = 1") + ":VALUE") == 1


@pytest.mark.parametrize("module", [".edited_values", "edited_values"])
def test_an_edited_import_is_read_again(write, module):
    file = write("main.py", f"from {module} import VALUE")
    for value in (1, 22):
        write("edited_values.py", f"VALUE = {value}")
        assert plugins.load(f"{file}:VALUE") == value


def test_a_missing_relative_import_is_named_with_its_line(write):
    with pytest.raises(InputError, match=r"main\.py:2: cannot be imported.*absent"):
        plugins.load(write("main.py", "\nfrom .absent import f") + ":f")


def test_source_files_are_listed_without_running_them(write):
    own = write("pack/main.py", "import json, numpy, covey, listed_beside\nfrom . import near\nraise SystemExit")
    imported = [
        write("pack/__init__.py"),
        write("pack/deep/far.py", "from .. import main"),
        write("pack/listed_beside.py"),
        write("pack/near.py", "def f():\n    from .deep.far import g"),
    ]
    write("pack/unused.py")
    assert plugins.source_files(f"{own}:f") == [own, *imported]


def test_source_files_of_a_module(write, tmp_path):
    init, own = write("listed_pack/__init__.py"), write("listed_pack/main.py", "import listed_pack.other")
    other = write("listed_pack/other.py")
    sys.path.append(str(tmp_path))
    assert plugins.source_files("listed_pack.main:f") == [own, init, other]
    for name in ("math", "json:loads", "numpy:sum", "covey.rewards.coin:random", "<python>:f", "absent.py"):
        assert plugins.source_files(name) == []
