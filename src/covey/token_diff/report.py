"""The pages and terminal summaries of `covey diff`, `covey replace` and `covey extrapolate`."""

import heapq
import math
import random
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from covey.data.images import MAX_LOGGED_IMAGES, thumbnail
from covey.data.images.parts import counted_marks
from covey.reporting.components import (
    HIGHER_IS_BETTER,
    Block,
    Chart,
    Charts,
    Note,
    ReportPage,
    ReportSection,
    ReportTable,
    Series,
    Tone,
    Verdict,
    Widget,
    with_intervals,
)
from covey.reporting.page import MAX_IMAGE_CHARACTERS, Gallery, write_page
from covey.run.logs import Line, is_rate
from covey.token_diff.analysis import Extrapolation, Replacement, measure_name
from covey.token_diff.records import MEASURES, MOVED, Diff, DiffText, RankedToken, ScoredText, histogram, title
from covey.types import ImageRef, Problem
from covey.utils.text import align_columns, one_line, printable, title_of

_EDGES = (0.01, 0.1, MOVED, 1, 3)
_MAX_POINTS = 1500  # of each author
_MOVERS = 12
_CONTEXTS = 8  # per ranked token
_NEIGHBOURS = 8  # tokens on each side of one
_TOKENS_PRINTED = 8
_TONES: tuple[Tone, ...] = ("plain", "good", "bad")
_AXES = {"fired": "positions at which the gate fired", "changed": "tokens changed"}
_HISTOGRAM_GUIDANCE = {
    "delta_logp": "The outer bars are the tokens that training changed most.",
    "base_entropy": "Further right, the base model was less certain.",
    "tuned_entropy": "Further right, the tuned model is less certain.",
    "kl_tuned_base": "Further right, the two models disagree more.",
    "kl_base_tuned": "Further right, the two models disagree more.",
}
_DELTA = (
    f"Δlog p = log p(tuned) − log p(base). A token counts as raised or lowered if |Δlog p| ≥ {MOVED}, "
    f"which changes its probability by a factor of {math.exp(MOVED):.2f} or more."
)
_COLUMNS = (
    '"Fired" is the percentage of positions at which the gate fired, and "changed" the percentage at which that gave '
    "a different token."
)
_REPLACEMENT = (
    "The base model writes each response, and the tuned model takes over for one token wherever a gate (a rule with "
    f"threshold τ) fires. {_COLUMNS}"
)
_EXTRAPOLATION = (
    "The base model writes each response. Wherever a gate (a rule with threshold τ) fires, the token is sampled from "
    f"the tuned model's log-probs plus γ times the change that training made to them. {_COLUMNS}"
)


def write_diff(diff: Diff, path: Path, problems: Iterable[Problem] = ()) -> None:
    """Write a diff as one HTML page. `problems` supply the prompts' images."""
    headings, *rows = diff.table()
    raised, lowered = diff.movers(_MOVERS)
    tokens = [_scatter(diff), _movers("Most raised", raised, "right"), _movers("Most lowered", lowered, "left")]
    sections = [
        ReportSection("Summary", [_verdict(diff)]),
        ReportSection(
            "Responses", _responses(diff, [*raised, *lowered], {problem.id: problem.images for problem in problems})
        ),
        ReportSection("Tokens", [Charts(tokens)]),
        ReportSection("Histograms", [Charts([_histogram(diff, measure) for measure in MEASURES])]),
        ReportSection("Statistics", [ReportTable(title="", columns=headings, rows=rows)]),
    ]
    write_page(
        ReportPage(
            title="Which tokens training changed",
            subtitle=f"Tuned model: {diff.tuned} · Base model: {diff.base}",
            sections=sections,
        ),
        path,
    )


def _verdict(diff: Diff) -> Verdict:
    def moved(sign: int, author: Any) -> str:
        return f"{diff.sides[author].fraction(lambda delta: sign * delta >= MOVED) or 0:.1%}"

    if "given" in diff.sides:
        text = f"Of these tokens, training made {moved(1, 'given')} more likely and {moved(-1, 'given')} less likely."
    else:
        lowered, raised = moved(-1, "base"), moved(1, "tuned")
        text = f"Training lowered the probability of {lowered} of the tokens in the base model's samples, "
        text += f"and raised that of {raised} in the tuned model's."
    return Verdict(text=text, subject=_DELTA)


def _responses(diff: Diff, ranked: Sequence[RankedToken], images: Mapping[str, Sequence[ImageRef]]) -> list[Block]:
    def asked(response: ScoredText) -> Any:
        return (response.prompt, images.get(response.problem_id)) if response.author == "given" else response.problem_id

    prompts: list[dict[str, Any]] = []
    positions: list[tuple[int, int]] = []
    shown = Gallery(MAX_IMAGE_CHARACTERS)
    for _, same in groupby(diff.responses[: diff.shown], asked):
        responses = list(same)
        cards = [_card(response, diff.right_or_wrong) for response in responses]
        positions += [(len(prompts), index) for index in range(len(cards))]
        id, prompt = responses[0].problem_id, responses[0].prompt
        prompts.append({"id": id, **_prompt(prompt, images.get(id, ()), shown), "responses": cards})
    note = (
        "Point at or tap a token to see what each model would write there. The arrow keys change the prompt, or the "
        "token once you have selected a response."
    )
    if diff.shown < len(diff.responses):
        note += f" These are the first {diff.shown:,} of {len(diff.responses):,} responses; tokens.jsonl has them all."
    tokens = [_ranked(token, diff.responses, positions) for token in ranked]
    return [Widget("tokens", {"prompts": prompts, "sources": shown.sources, "ranked": tokens}), Note(note)]


def _ranked(token: RankedToken, responses: Sequence[ScoredText], positions: Sequence[tuple[int, int]]) -> Any:
    """Describe a ranked token with the occurrences that add most to its total, from all the responses.

    `positions` has the prompt and the card of each response that the page shows.
    """

    def context(index: int, at: int) -> dict[str, Any]:
        response, near = responses[index], slice(max(0, at - _NEIGHBOURS), at + _NEIGHBOURS + 1)
        return {
            "source": f"{response.author}, {response.problem_id}",
            "tokens": response.tokens[near],
            "deltas": response.delta_logp[near],
            "at": at - near.start,
            "link": (*positions[index], at) if index < len(positions) else None,
        }

    occurrences = (
        (index, at)
        for index, response in enumerate(responses)
        for at, id in enumerate(response.response_ids)
        if id == token.id
    )
    largest = heapq.nlargest(_CONTEXTS, occurrences, lambda o: token.total * responses[o[0]].delta_logp[o[1]])
    direction = "raised" if token.total > 0 else "lowered"
    return vars(token) | {"direction": direction, "contexts": [context(*occurrence) for occurrence in largest]}


def _prompt(text: str, refs: Sequence[ImageRef], shown: Gallery) -> dict[str, Any]:
    if not refs:
        return {"prompt": text}
    indices = [shown.add(image.digest, partial(thumbnail, image)) for image in refs[:MAX_LOGGED_IMAGES]]
    return {"prompt": counted_marks(text), "images": {"places": indices, "count": len(refs)}}


def _card(response: ScoredText, right_or_wrong: bool) -> dict[str, Any]:
    tags = [("cut", "truncated")] * response.truncated
    if response.outcome is not None:
        mark = ("wrong", "right")[int(response.outcome)] if right_or_wrong else ""
        tags.append((mark, mark or f"reward {response.outcome:.3g}"))
    metrics = {name: value for name, value in vars(response).items() if name not in DiffText.__annotations__}
    turn = f", turn {response.turn + 1}" if response.turn else ""
    return {"title": response.author + turn, "tags": tags, "response_ids": response.response_ids, **metrics}


def _scatter(diff: Diff) -> Chart:
    series, thinned = [], False
    for author, side in diff.sides.items():
        indices = sorted(random.Random(0).sample(range(side.tokens), min(side.tokens, _MAX_POINTS)))
        logps, deltas, ids = map(side.values, ("base_logp", "delta_logp", "response_ids"))
        x, y = [math.exp(logps[index]) for index in indices], [deltas[index] for index in indices]
        series.append(Series(name=title(author), x=x, y=y, notes=[repr(diff.spell(int(ids[p]))) for p in indices]))
        thinned |= side.tokens > _MAX_POINTS
    return Chart(
        title="Δlog p against base probability",
        caption="Each point is a token." + f" Up to {_MAX_POINTS:,} are drawn at random per colour." * thinned,
        guidance="Training made tokens above 0 more likely, and those below 0 less likely.",
        series=series,
        kind="points",
        x_title="probability under the base model",
        percent_x=True,
        zero_line=True,
    )


def _movers(heading: str, movers: Sequence[RankedToken], side: str) -> Chart:
    names = [f"{mover.text!r} ×{mover.count}" for mover in movers]
    notes = [f"{mover.total / mover.count:+.2f} each time" for mover in movers]
    # Two ids can be spelt alike, and each needs a row.
    names = [name + " " * names[:index].count(name) for index, name in enumerate(names)]
    series = Series(x=names, y=[mover.total for mover in movers], notes=notes)
    return Chart(
        title=heading,
        caption="Δlog p summed over a token's occurrences, whose number follows the ×. Select a row for its contexts.",
        guidance=f"Further {side} is a larger change.",
        series=[series],
        kind="dots",
        categories=names,
        links=[mover.id for mover in movers],
        zero_line=True,
    )


def _histogram(diff: Diff, measure: str) -> Chart:
    edges = (*(-edge for edge in _EDGES[:0:-1]), *_EDGES[1:]) if measure == "delta_logp" else _EDGES
    names = [f"< {edges[0]:g}", *(f"{low:g} to {high:g}" for low, high in pairwise(edges)), f"≥ {edges[-1]:g}"]
    series = [
        Series(name=title(author), x=names, y=[share or None for share in histogram(side.values(measure), edges)])
        for author, side in diff.sides.items()
    ]
    return Chart(
        title=MEASURES[measure],
        caption="The percentage of tokens in each range, on a log scale.",
        guidance=_HISTOGRAM_GUIDANCE[measure],
        series=series,
        kind="bars",
        x_title="nats",
        categories=names,
        percent=True,
        log_y=True,
    )


def write_replacement(sweeps: Sequence[Replacement], base: str, tuned: str, path: Path) -> None:
    def blocks(sweep: Replacement) -> list[Block]:
        charts = Charts([_recovery(sweep, share) for share in _AXES])
        tables = [_table(rows) for rows in (sweep.needs_table(), sweep.points_table()) if rows]
        return [Verdict(text=sweep.verdict(), subject=title_of(sweep.base)), Note(_REPLACEMENT), charts, *tables]

    sections = [ReportSection(sweep.base["set"], blocks(sweep)) for sweep in sweeps]
    write_page(
        ReportPage(
            title="Selective replacement", subtitle=f"Tuned model: {tuned} · Base model: {base}", sections=sections
        ),
        path,
    )


def write_extrapolation(sweeps: Sequence[Extrapolation], base: str, tuned: str, path: Path) -> None:
    def blocks(sweep: Extrapolation) -> list[Block]:
        verdict = Verdict(text=sweep.verdict(), tone=_TONES[sweep.sign], subject=title_of(sweep.arms[0]))
        return [verdict, Note(_EXTRAPOLATION), *map(Note, sweep.notes()), _table(sweep.arms_table())]

    sections = [ReportSection(sweep.arms[0]["set"], blocks(sweep)) for sweep in sweeps]
    sections.append(
        ReportSection("Search for γ and τ", [Charts([_search(sweeps[0].grid)]), _table(sweeps[0].grid_table())])
    )
    write_page(
        ReportPage(title="Extrapolation", subtitle=f"Tuned model: {tuned} · Base model: {base}", sections=sections),
        path,
    )


def _table(rows: Sequence[Sequence[str]]) -> ReportTable:
    return ReportTable(title="", columns=rows[0], rows=[[cell.replace(" (", "\n(") for cell in r] for r in rows[1:]])


def _series(name: str, x: Sequence[float], lines: Sequence[Line]) -> Series:
    return with_intervals(
        Series(name=name, x=x, y=[line["avg"] for line in lines]), [line["interval"] for line in lines]
    )


def _recovery(sweep: Replacement, share: str) -> Chart:
    curves = {gate: sorted(sweep.curve(gate)[:-1], key=lambda line: line[share]) for gate in sweep.gates}
    series = [_series(gate, [line[share] for line in curve], curve) for gate, curve in curves.items()]
    widest = max(line[share] for curve in curves.values() for line in curve)
    tuned = Series(name="the tuned model", x=[0.0, widest], y=[sweep.tuned["avg"]] * 2, faint=True)
    return Chart(
        title=f"{measure_name(sweep.base)} against {_AXES[share]}",
        caption="One curve per gate, starting from the base model at 0%. Bands are 95% intervals.",
        guidance="Higher and further left is better: more of the gain from fewer tokens.",
        series=[*series, with_intervals(tuned, [sweep.tuned["interval"]] * 2)],
        x_title=_AXES[share],
        percent=is_rate(sweep.base),
        percent_x=True,
        tall=True,
    )


def _search(grid: Sequence[Line]) -> Chart:
    ordered = sorted(grid, key=lambda line: line["guide"]["gamma"])
    by_tau = {
        tau: [line for line in ordered if line["guide"]["tau"] == tau]
        for tau in sorted({line["guide"]["tau"] for line in grid})
    }
    return Chart(
        title=f"{measure_name(grid[0])} on the validation split",
        caption="One curve per gate threshold τ. The best point is then evaluated on the test set.",
        guidance=HIGHER_IS_BETTER,
        series=[_series(f"τ = {tau:g}", [line["guide"]["gamma"] for line in own], own) for tau, own in by_tau.items()],
        x_title="γ (extrapolation strength)",
        percent=is_rate(grid[0]),
        tall=True,
    )


def describe_diff(diff: Diff) -> str:
    """Describe a diff for the terminal."""
    text = [*align_columns(diff.table()), "", *_wrapped(_DELTA), ""]
    for label, movers in zip(("Most raised: ", "Most lowered:"), diff.movers(_TOKENS_PRINTED), strict=True):
        text.append(f"{label} {'  '.join(one_line(repr(mover.text)) for mover in movers) or 'none'}")
    return "\n".join(text)


def describe_replacement(sweeps: Sequence[Replacement]) -> str:
    def describe(sweep: Replacement) -> list[list[str]]:
        title = title_of(sweep.base)
        return [
            [title, *align_columns(sweep.points_table())],
            align_columns(sweep.needs_table()),
            [printable(sweep.verdict())],
        ]

    return _paragraphs([_wrapped(_REPLACEMENT), *(part for sweep in sweeps for part in describe(sweep))])


def describe_extrapolation(sweeps: Sequence[Extrapolation]) -> str:
    parts = [
        part
        for each in sweeps
        for part in (align_columns(each.arms_table()), [printable(each.verdict()), *each.notes()])
    ]
    return _paragraphs([_wrapped(_EXTRAPOLATION), align_columns(sweeps[0].grid_table()), *parts])


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 120)


def _paragraphs(parts: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in parts if lines)
