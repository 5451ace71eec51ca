"""Traverse the tensors of nested dataclasses, tuples and dicts."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

Tree = TypeVar("Tree")


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Return a copy of `tree` with `function` applied to each tensor. Cached properties are not copied."""

    def map_node(node: Any) -> Any:
        if isinstance(node, Tensor):
            return function(node)
        if isinstance(node, dict):
            return {key: map_node(value) for key, value in node.items()}
        if isinstance(node, tuple):
            return getattr(node, "_make", tuple)(map(map_node, node))
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **{field.name: map_node(getattr(node, field.name)) for field in fields(node)})
        return node

    return map_node(tree)


def list_tensors(tree: object) -> list[Tensor]:
    tensors: list[Tensor] = []

    def record_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(record_tensor, tree)
    return tensors


def move_tensors(tree: Tree, device: torch.device) -> Tree:
    """Move the tensors of `tree` to `device`. Host-to-CUDA copies use pinned memory and are non-blocking."""

    def move_tensor(tensor: Tensor) -> Tensor:
        is_host_to_cuda = device.type == "cuda" and tensor.is_cpu
        return tensor.pin_memory().to(device, non_blocking=True) if is_host_to_cuda else tensor.to(device)

    return map_tensors(move_tensor, tree)
