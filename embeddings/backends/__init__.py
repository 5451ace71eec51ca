"""Implementations of embedding tables."""
