"""Novelty detection and unsupervised continual learning on compiled kernels."""

import pkgutil

# Run from a checkout, this folder hides the installed one, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from ucl_fast.ops.assign import assign
from ucl_fast.ops.herd import herd, herd_by_class
from ucl_fast.ops.kmeans import EmptyClustersWarning, KMeansResult, kmeans
from ucl_fast.ops.scores import energy, max_softmax, score_logits
from ucl_fast.ops.task_confidence import task_confidence
