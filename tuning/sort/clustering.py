"""K-means clustering of style features."""

import numpy as np
from scipy.cluster.vq import kmeans, vq
from scipy.spatial.distance import cdist

_COMPONENT_COUNT, _RESTART_COUNT = 16, 10
_MAX_GROUPS, _MIN_FILES_PER_GROUP = 8, 3
_MAX_FITTED_FILES = 2000
# Prefer more groups: merging two groups by hand is easier than splitting a mixed one.
_MIN_SILHOUETTE_RATIO = 0.75


def cluster_styles(styles: list[np.ndarray], group_count: int | None) -> list[np.ndarray]:
    """Return each group's file indices by distance to its centre, with the largest group first.

    `group_count` defaults to the largest count whose silhouette is at least 75% of the best.
    """
    points = _embed_styles(styles)
    sample = points[:: -(-len(points) // _MAX_FITTED_FILES)]
    distinct_count = len(np.unique(sample.round(6), axis=0))
    max_groups = min(_MAX_GROUPS, max(2, distinct_count // _MIN_FILES_PER_GROUP))
    candidates = [
        kmeans(sample, min(count, distinct_count), _RESTART_COUNT, seed=0)[0]
        for count in ([group_count] if group_count else range(2, max_groups + 1))
    ]
    pairwise = cdist(sample, sample)
    scores = [_compute_silhouette(pairwise, vq(sample, centres)[0]) for centres in candidates]
    threshold = min(max(scores), _MIN_SILHOUETTE_RATIO * max(scores))
    centres = candidates[np.flatnonzero(np.array(scores) >= threshold)[-1]]
    assignments, distances = vq(points, centres)
    order = distances.argsort(kind="stable")
    groups = [order[assignments[order] == group] for group in np.unique(assignments)]
    return sorted(groups, key=lambda group: (-len(group), group.min()))


def _embed_styles(styles: list[np.ndarray]) -> np.ndarray:
    """Project `styles` onto their principal components, weighting each feature level equally."""
    levels = []
    for style in styles:
        scores = (style - style.mean(0, np.float64)) / (style.std(0) + 1e-6)
        levels.append(scores / np.linalg.norm(scores, axis=1, keepdims=True).clip(1e-6))
    points = np.hstack(levels)
    points -= points.mean(0)
    return points @ np.linalg.eigh(points.T @ points)[1][:, -_COMPONENT_COUNT:]


def _compute_silhouette(distances: np.ndarray, assignments: np.ndarray) -> float:
    """Compute the mean silhouette (b − a) / max(a, b) (Rousseeuw, 1987).

    a is a point's mean distance to the rest of its group, and b to the nearest other group.
    """
    members = assignments[:, None] == np.unique(assignments)
    if members.shape[1] < 2:
        return 0
    sizes, totals = members.sum(0), distances @ members
    peer_counts = members @ sizes - 1
    within = totals[members] / peer_counts.clip(1)
    between = np.where(members, np.inf, totals / sizes).min(1)
    return float(np.mean((peer_counts > 0) * (between - within) / np.maximum(within, between)))
