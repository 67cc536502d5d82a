"""These modules score novelty and discover classes. They learn nothing from what they see."""
