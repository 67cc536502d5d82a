"""These modules work out each change to a learner. The engine then publishes the new state."""
