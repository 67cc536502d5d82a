"""A saved learner's folder, and the steps that a team takes on it."""
