"""The page of `covey diff`."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from covey.diff.records import MEASURES, DiffText, ScoredText
from covey.diff.summary import MOVED, Diff, RankedToken, histogram, title
from covey.images import ImageRef
from covey.images.parts import counted_marks
from covey.images.thumbnails import MOST_SHOWN, thumbnail
from covey.report import gallery
from covey.report.blocks import Block, Charts, Note, Page, PageTable, Section, Verdict, Widget
from covey.report.charts import Chart, Series
from covey.report.page import write_page
from covey.types import Problem

_EDGES = (0.01, 0.1, MOVED, 1, 3)
_MOST_POINTS = 1500  # of each author
_MOVERS = 12


def write_diff(diff: Diff, path: Path, problems: Iterable[Problem] = ()) -> None:
    """`problems` are for their images."""
    headings, *rows = diff.table()
    raised, lowered = diff.movers(_MOVERS)
    tokens = [_scatter(diff), _movers("Most raised", raised), _movers("Most lowered", lowered)]
    sections = [
        Section("Summary", [_verdict(diff)]),
        Section("Responses", _responses(diff, {problem.id: problem.images for problem in problems})),
        Section("Tokens", [Charts(tokens)]),
        Section("Histograms", [Charts([_histogram(diff, measure) for measure in MEASURES])]),
        Section("Figures", [PageTable(title="", columns=headings, rows=rows)]),
    ]
    write_page(Page(title="Δlog p", subtitle=f"{diff.tuned} against {diff.base}", sections=sections), path)


def _verdict(diff: Diff) -> Verdict:
    def moved(sign: int, author: Any) -> str:
        return f"{diff.sides[author].share(lambda delta: sign * delta >= MOVED) or 0:.1%}"

    if "given" in diff.sides:
        text = f"Of these tokens, training raised {moved(1, 'given')} and lowered {moved(-1, 'given')}."
    else:
        lowered, raised = moved(-1, "base"), moved(1, "tuned")
        text = f"Training lowered {lowered} of the base model's tokens, and raised {raised} of the tuned one's."
    return Verdict(
        text=text, subject=f"Δlog p = log p(tuned) − log p(base). A token counts if that is {MOVED} or more either way."
    )


def _responses(diff: Diff, images: Mapping[str, Sequence[ImageRef]]) -> list[Block]:
    def asked(response: ScoredText) -> Any:
        return (response.prompt, images.get(response.problem_id)) if response.author == "given" else response.problem_id

    prompts, shown = [], gallery.Gallery(gallery.MOST_EMBEDDED)
    for _, same in groupby(diff.responses[: diff.shown], asked):
        responses = list(same)
        cards = [_card(response, diff.right_or_wrong) for response in responses]
        id, prompt = responses[0].problem_id, responses[0].prompt
        prompts.append({"id": id, **_prompt(prompt, images.get(id, ()), shown), "responses": cards})
    note = "Point at a token, or select a response and use the arrow keys, to see what each model would write there."
    if diff.shown < len(diff.responses):
        note += f" These are the first {diff.shown:,} of {len(diff.responses):,} responses; tokens.jsonl has them all."
    return [Widget("tokens", {"prompts": prompts, "sources": shown.sources}), Note(note)]


def _prompt(text: str, pictures: Sequence[ImageRef], shown: gallery.Gallery) -> dict[str, Any]:
    if not pictures:
        return {"prompt": text}
    places = [shown.place_of(picture.digest, partial(thumbnail, picture)) for picture in pictures[:MOST_SHOWN]]
    return {"prompt": counted_marks(text), "images": {"places": places, "count": len(pictures)}}


def _card(response: ScoredText, right_or_wrong: bool) -> dict[str, Any]:
    tags = [("cut", "cut off")] * response.truncated
    if response.outcome is not None:
        mark = ("wrong", "right")[int(response.outcome)] if right_or_wrong else ""
        tags.append((mark, mark or f"reward {response.outcome:.3g}"))
    figures = {name: value for name, value in vars(response).items() if name not in DiffText.__annotations__}
    turn = f", turn {response.turn + 1}" if response.turn else ""
    return {"title": response.author + turn, "tags": tags, "response_ids": response.response_ids, **figures}


def _scatter(diff: Diff) -> Chart:
    series, thinned = [], False
    for author, side in diff.sides.items():
        places = sorted(random.Random(0).sample(range(side.tokens), min(side.tokens, _MOST_POINTS)))
        logps, deltas, ids = map(side.values, ("base_logp", "delta_logp", "response_ids"))
        x, y = [math.exp(logps[place]) for place in places], [deltas[place] for place in places]
        series.append(Series(name=title(author), x=x, y=y, notes=[repr(diff.spell(int(ids[p]))) for p in places]))
        thinned |= side.tokens > _MOST_POINTS
    return Chart(
        title="Δlog p against base probability",
        caption=f"{_MOST_POINTS:,} random tokens of each." if thinned else "A point is a token.",
        series=series,
        kind="points",
        x_title="probability under the base model",
        percent_x=True,
        zero_line=True,
    )


def _movers(heading: str, movers: Sequence[RankedToken]) -> Chart:
    names = [f"{mover.text!r} ×{mover.count}" for mover in movers]
    notes = [f"{mover.total / mover.count:+.2f} each time" for mover in movers]
    # Two ids can be spelt alike, and each needs a row.
    names = [name + " " * names[:place].count(name) for place, name in enumerate(names)]
    series = Series(x=names, y=[mover.total for mover in movers], notes=notes)
    caption = "The sum of Δlog p over the times that a token was written."
    return Chart(title=heading, caption=caption, series=[series], kind="dots", categories=names, zero_line=True)


def _histogram(diff: Diff, measure: str) -> Chart:
    edges = (*(-edge for edge in _EDGES[:0:-1]), *_EDGES[1:]) if measure == "delta_logp" else _EDGES
    names = [f"< {edges[0]:g}", *(f"{low:g} to {high:g}" for low, high in pairwise(edges)), f"≥ {edges[-1]:g}"]
    series = [
        Series(name=title(author), x=names, y=[share or None for share in histogram(side.values(measure), edges)])
        for author, side in diff.sides.items()
    ]
    return Chart(
        title=MEASURES[measure],
        caption="The share of tokens, on a log scale.",
        series=series,
        kind="bars",
        x_title="nats",
        categories=names,
        percent=True,
        log_y=True,
    )
