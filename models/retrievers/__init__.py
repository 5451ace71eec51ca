"""Models that produce query vectors for an index."""
