"""These modules define what a learner has learned: its model, classes, rows and history."""
