"""Scoring novelty and discovering classes, neither of which changes a learner."""
