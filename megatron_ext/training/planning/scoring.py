"""Chooses the layout in which a teacher or a reference model scores."""

from collections.abc import Sequence

from megatron_ext.parallel.layout import Layout
from megatron_ext.training.job import Job


def best_scoring_layout(reference: Job, candidates: Sequence[Layout]) -> Layout:
    """Returns the first candidate."""
    return candidates[0]
