"""Build held-out evaluation cases and compute their metrics."""
