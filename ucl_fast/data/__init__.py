"""Reads every kind of input that a user may give, as batches of images or embeddings.

`open.open_source` is the entry point. It returns a `base.Source`, whatever the input was.
"""
