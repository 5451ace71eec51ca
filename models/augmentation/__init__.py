"""Augmentation of histories for contrastive training."""
