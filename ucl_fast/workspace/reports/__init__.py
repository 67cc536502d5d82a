"""Static pages and tables that show a learner to a person."""
