import back_ends
import pytest

from covey.engine import runner


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Engines are built with fixed shapes, small enough to be outgrown. Gives the graphs that they record."""
    monkeypatch.setattr(runner, "_FEWEST_ROWS", 2)
    return back_ends.use(monkeypatch, "graphs", page_size=8).recorded
