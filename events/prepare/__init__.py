"""Build a dataset from a log, or append to one."""
