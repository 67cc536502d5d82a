"""The results that the paper reports."""

from typing import Any

# These are the AUROC, AUPR and FPR95 of task confidence on CIFAR-100, by method and step size, from
# the supplement of arXiv 2204.05462.
PUBLISHED = {
    ("distill", 5): (0.754, 0.959, 0.793),
    ("distill", 10): (0.736, 0.915, 0.824),
    ("distill", 20): (0.729, 0.874, 0.814),
    ("lucir", 5): (0.762, 0.963, 0.786),
    ("lucir", 10): (0.742, 0.921, 0.819),
    ("lucir", 20): (0.734, 0.879, 0.806),
}


def published_auroc(config: dict[str, Any]) -> float | None:
    """Returns the paper's AUROC for a run's method and step size, or None if it has none."""
    published = PUBLISHED.get((config["method"], config["step_size"]))
    return published[0] if published else None
