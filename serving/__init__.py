"""Inference, serving bundles, the HTTP server and the model registry."""
