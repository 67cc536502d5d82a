"""Works on a saved learner's folder: its last discovery, the edits to it, and reports on it."""
