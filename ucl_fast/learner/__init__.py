"""This package holds `Learner`, which joins data, models, training, detectors and discovery.

`learner.py` is the public facade, and `engine.py` swaps one immutable state for the next. The
subpackages define that state, work out each change to it, score and search with it, and save it.
"""
