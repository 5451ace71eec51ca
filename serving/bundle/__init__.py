"""Write and load serving bundles."""
