"""Compute recommendations and explanations from a loaded bundle."""
