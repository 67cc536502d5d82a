"""The changes to a learner. Each takes a state and returns the next one."""
