"""Proposes new classes among the features of a batch, without being told how many there are.

The steps run in this order:

1. `space` projects the batch and the known classes' exemplars to unit rows.
2. `graph` links each row to its nearest neighbours.
3. `overcluster` cuts the rows into small, nearly pure pieces.
4. `merge` joins the pieces to each other, or to known classes.
5. `proposals` and `watch` judge the groups that result.

`search` runs the first three. `eviction` chooses the rows that wait for a later batch. Nothing here
uses a model or a file, and no limit depends on the scale of the features.

The limits were tuned on embeddings of CIFAR-100 and Banking77, and on digits; they are not derived.
The comment on each says what it is for. Check a change with benchmarks/test_discovery.py.
"""
