"""Run a model on requests. Evaluation shares this code."""
