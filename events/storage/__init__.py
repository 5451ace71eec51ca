"""Paths, manifests and SQL connections, on a file system or on S3."""
