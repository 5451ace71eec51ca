"""One training step, in its dynamic and static forms."""
