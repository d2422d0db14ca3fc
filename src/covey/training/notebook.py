"""Running in a Jupyter notebook: a display that updates in place, inline pages, and cells that are run again."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

from covey.run.files import numbered
from covey.run.writer import is_being_written
from covey.utils.text import printable

_REFRESH_INTERVAL = 0.5  # seconds
_PAGE_HEIGHT = 640  # pixels


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel, as in Jupyter, Colab or VS Code."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class LiveDisplay:
    """One output of a cell, with a progress bar and some lines of text that are replaced as the job goes on."""

    def __init__(self, done: int, total: int) -> None:
        self.done, self.status = done, ""
        self.lines: dict[str, str] = {}
        """The newest line on each subject, such as the last step or a test set."""
        self._total, self._shown_at = total, 0.0
        self._handle = _display(self._content(), display_id=True)

    def refresh(self, force: bool = False) -> None:
        if force or time.monotonic() - self._shown_at >= _REFRESH_INTERVAL:
            self._shown_at = time.monotonic()
            self._handle.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        text = printable("\n".join([f"{self.done}/{self._total}  {self.status}".rstrip(), *self.lines.values()]))
        bar = f'<progress value="{self.done}" max="{self._total}" style="width: 100%"></progress>'
        return {"text/plain": text, "text/html": f"{bar}<pre>{escape(text)}</pre>"}


def show(summary: str, page: Path | None = None) -> None:
    """In a notebook, show a job's closing text and its HTML page. Elsewhere do nothing."""
    if not in_notebook():
        return
    if summary:
        _display({"text/plain": printable(summary)})
    if page is not None and page.is_file():
        # The frame keeps the page's styles and scripts apart from the notebook's.
        source, style = escape(page.read_text(encoding="utf-8")), f"width: 100%; height: {_PAGE_HEIGHT}px; border: 0"
        frame = f'<iframe sandbox="allow-scripts" title="Report" style="{style}" srcdoc="{source}"></iframe>'
        _display({"text/plain": printable(f"Report: {page}"), "text/html": frame})


@contextmanager
def rerunnable(folder: Path, is_earlier_result: Callable[[Path], bool]) -> Iterator[None]:
    """In a notebook, rename what an earlier execution left in `folder`, so that the cell can write there again.

    Later cells then find the new result under the same name. If the block fails before it writes, the old one returns.
    """
    folder, aside = folder.expanduser().absolute(), None
    if in_notebook():
        gc.collect()  # the last execution's model may still hold the GPU's memory
        if is_earlier_result(folder) and not (is_being_written(folder) or Path.cwd().is_relative_to(folder)):
            aside = next(free for free in numbered(folder.with_name(f"{folder.name}.earlier")) if not free.exists())
            folder.rename(aside)
    try:
        yield
    finally:
        if aside is not None and not folder.exists():
            aside.rename(folder)
        elif aside is not None:
            print(printable(f"What {folder} held before is now in {aside}."), file=sys.stderr)


def _display(content: dict[str, str], **options: Any) -> Any:
    from IPython.display import display

    return display(content, raw=True, **options)
