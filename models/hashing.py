"""Counter-based random numbers. Value i depends only on a key and i, not on the device or the number of draws."""

import torch
from torch import Tensor

# SplitMix64's multipliers, as signed integers. Products wrap around.
_MULTIPLIERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_RESULT_BITS = 53


def hash_counters(key: Tensor, counters: Tensor) -> Tensor:
    """Return an integer in [0, 2^53) per counter. `key` must itself be random, because key + counter is hashed."""
    bits = key + counters
    for multiplier in _MULTIPLIERS:
        bits = bits * multiplier
        bits = bits ^ (bits >> 31)
    return bits & (2**_RESULT_BITS - 1)


def scale_to_unit_interval(hashes: Tensor) -> Tensor:
    return hashes.double() * 2.0**-_RESULT_BITS


def draw_key(device: torch.device) -> Tensor:
    """Draw one hash key from torch's generator."""
    return torch.randint(2**62, (), device=device)


def draw_uniform(like: Tensor) -> Tensor:
    """Return `rand_like(like)` in float64. Appending rows to `like` changes neither the other rows nor later draws."""
    counters = torch.arange(like.numel(), device=like.device).view(like.shape)
    return scale_to_unit_interval(hash_counters(draw_key(like.device), counters))
