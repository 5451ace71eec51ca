"""Kubernetes manifests and API client for training jobs. This package imports no other Chronorec package."""
