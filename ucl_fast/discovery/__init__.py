"""Proposes new classes among the features of a batch, without being told how many there are.

The steps run in this order:

1. `space` projects the batch and the known classes' exemplars to unit rows.
2. `graph` links each row to its nearest neighbours.
3. `overcluster` cuts the rows into small, nearly pure pieces.
4. `merge` joins the pieces to known classes, and to each other by the rule in `modularity`.
5. `proposals` judges the groups that result by the tests in `evidence`, and `watch` searches the
   other rows.

`search` runs the first three. `eviction` chooses the rows that wait for a later batch. Nothing here
uses a model or a file, and no limit depends on the scale of the features.

The constants were chosen on embeddings of CIFAR-100, Banking77 and groceries, and on digits. The
comment on each says what it is for. Check a change with benchmarks/test_discovery.py.
"""
