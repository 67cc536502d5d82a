"""What a learner has learned: its model, classes, rows and history."""
