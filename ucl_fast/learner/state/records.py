"""This module presents the ledger as the table that `Learner.records` returns."""

from typing import TYPE_CHECKING

import numpy as np

from ucl_fast.learner.state.ledger import COPY, HELD_OUT, JUNK, POOL, REJECTED
from ucl_fast.learner.state.state import State

if TYPE_CHECKING:
    import pandas


def tabulate_rows(state: State) -> "pandas.DataFrame":
    """Returns a table of the live rows: class by class, and each class's exemplars first."""
    import pandas

    ledger = state.ledger
    statuses = {
        "pool": ledger.labels == POOL,
        "junk": ledger.labels == JUNK,
        "rejected": ledger.labels == REJECTED,
        "held out": ledger.roles == HELD_OUT,
        "copy": ledger.roles == COPY,
        "exemplar": ledger.ranks >= 0,
    }
    labels = state.catalogue.answers_of(ledger.labels).clip(-1)
    order = np.lexsort((ledger.ranks, ledger.ranks < 0, labels, labels < 0))
    order = order[ledger.alive[order]]
    columns = {
        "row": ledger.keys[order],
        "file": pandas.Series(ledger.files[order], dtype=object),
        "label": labels[order],
        "status": np.select([*statuses.values()], [*statuses], "learned")[order],
        "batch": ledger.batches[order],
    }
    return pandas.DataFrame(columns)
