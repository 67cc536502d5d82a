"""`Learner`, its settings and its state: the one place that joins the packages below."""
