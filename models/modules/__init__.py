"""Layers specific to a family of models."""
