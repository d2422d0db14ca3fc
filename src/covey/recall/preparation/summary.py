"""What a preparation made, and what it left out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """Saved as `summary.json`."""

    folder: str
    rules: int
    rules_cited: int
    conversations: int
    decision_points: Mapping[str, int]
    """By split."""
    split_conversations: Mapping[str, int]
    labelled_by: Mapping[str, int]
    refined: int
    """Labels that passed after they were sent back."""
    dropped: Mapping[str, int]
    """Decision points for which the teacher wrote no sound label, by the last fault."""
    skipped: Mapping[str, int]
    """Messages of the assistant's that no teacher was asked about, by the reason."""
    requests: int
    cached_replies: int

    def describe(self) -> str:
        total = sum(self.decision_points.values())
        sources = f"{self.conversations:,} conversation{'s' * (self.conversations != 1)}"
        lines = [
            f"{total:,} decision point{'s' * (total != 1)} from {sources}, in {self.folder}",
            *(
                f"  {name:<10} {count:>6,} from {self.split_conversations[name]:,}"
                for name, count in self.decision_points.items()
            ),
            f"They cite {self.rules_cited:,} of the {self.rules:,} rules.",
            *_counts("Labelled by", self.labelled_by),
            *_counts("Dropped, with the teacher's answers in dropped.jsonl", self.dropped),
            *_counts("Messages of the assistant's that were skipped", self.skipped),
        ]
        if self.requests or self.cached_replies:
            lines.append(
                f"Teacher: {self.requests:,} requests, and {self.cached_replies:,} replies from the cache. "
                f"{self.refined:,} labels passed after being sent back."
            )
        return "\n".join(lines)


def _counts(heading: str, counts: Mapping[str, int]) -> list[str]:
    return [f"{heading}:", *(f"  {n:>6,}  {name}" for name, n in Counter(counts).most_common())] if counts else []
