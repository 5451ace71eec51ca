"""Models that score given candidates."""
