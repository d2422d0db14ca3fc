"""A test set with its images shuffled, on which a model scores only what it gets without looking."""

from dataclasses import replace

from covey.images import ImageRef
from covey.tasks.mixing import permutation
from covey.tasks.problems import ProblemSet
from covey.types import Problem

Images = tuple[ImageRef, ...]


def with_shuffled_images(problems: ProblemSet, seed: int) -> tuple[ProblemSet, int]:
    """Each problem gets as many images from another, never its own. Also, how many could be given none.

    Its columns stay as they are, so that rewards judge by the true row.
    """
    shown = [problem.images for problem in problems.select(problems.image_counts > 0)]
    others: dict[Images, Images] = {}
    for count in set(map(len, shown)):
        alike = list(dict.fromkeys(images for images in shown if len(images) == count))
        if len(alike) > 1:
            ring = [alike[place] for place in permutation(len(alike), seed, "images", count)]
            others |= zip(ring, [*ring[1:], ring[0]], strict=True)

    def problem_at(index: int) -> Problem:
        problem = problems.problem_at(index)
        return replace(problem, images=others.get(problem.images, problem.images))

    shuffled = replace(problems, problem_at=problem_at, digest=f"{problems.digest} shuffled by {seed}")
    return shuffled, len(problems) - sum(images in others for images in shown)
