"""Models without trained parameters."""
