"""A sharding rule, and how it merges mappings. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritongrad._core.arguments import is_int

Mapping = tuple[int, ...]
Labels = tuple[int | None, ...]
"""A name for each axis of a tensor, as in einsum. An axis named None is never sharded, and claims no mesh dimension."""


class Layouts(NamedTuple):
    """The mapping that each input must have, and the mapping that each output then has."""

    inputs: tuple[Mapping, ...]
    outputs: tuple[Mapping, ...]


@dataclass(frozen=True)
class Rule:
    """How the axes of an op's inputs and outputs correspond. Get one from `split_rule` or its like."""

    _inputs: tuple[Labels, ...]
    _outputs: tuple[Labels, ...]
    _whole: frozenset[int] = frozenset()
    """The axes of which the op needs every position on one rank."""

    def infer_forward(self, *inputs: Sequence[int]) -> Layouts:
        """The layouts that follow from a mapping for each input."""
        return self._infer(self._inputs, inputs, "input")

    def infer_backward(self, *outputs: Sequence[int]) -> Layouts:
        """The layouts that follow from a mapping for each output. This is layout inference, not the gradient.

        Mappings merge first to last. A sharded axis beats -1, and a mesh dimension stays with the first axis to claim
        it. Only then are the axes that the op needs whole set to -1. One axis on two mesh dimensions is a ValueError.
        """
        return self._infer(self._outputs, outputs, "output")

    def _infer(self, tensors: tuple[Labels, ...], mappings: Sequence[Sequence[int]], side: str) -> Layouts:
        if len(mappings) != len(tensors):
            raise ValueError(f"expected a mapping for each of {len(tensors)} {side}s, but got {len(mappings)}")
        claims: dict[int, int] = {}
        for at, (labels, mapping) in enumerate(zip(tensors, mappings, strict=True)):
            if len(mapping) != len(labels):
                raise ValueError(f"{side} {at} has {len(labels)} axes, but its mapping is {list(mapping)}")
            for axis, (label, mesh_dim) in enumerate(zip(labels, checked(mapping), strict=True)):
                if label is not None and mesh_dim >= 0 and claims.setdefault(label, mesh_dim) != mesh_dim:
                    raise ValueError(
                        f"axis {axis} of {side} {at} is sharded on mesh dimension {mesh_dim}, "
                        f"but an earlier {side} shards that axis on mesh dimension {claims[label]}"
                    )
        owners: dict[int, int] = {}
        for label, mesh_dim in claims.items():
            owners.setdefault(mesh_dim, label)
        sharded: dict[int | None, int] = {label: dim for dim, label in owners.items() if label not in self._whole}

        def mapped(side: tuple[Labels, ...]) -> tuple[Mapping, ...]:
            return tuple(tuple(sharded.get(label, -1) for label in labels) for labels in side)

        return Layouts(mapped(self._inputs), mapped(self._outputs))


def checked(mapping: Sequence[int]) -> Mapping:
    if not all(is_int(mesh_dim) and mesh_dim >= -1 for mesh_dim in mapping):
        raise ValueError(f"a mapping holds mesh dimensions and -1, but got {list(mapping)}")
    used = [mesh_dim for mesh_dim in mapping if mesh_dim >= 0]
    if len(set(used)) < len(used):
        raise ValueError(f"a mesh dimension can shard only one axis of a tensor, but got {list(mapping)}")
    return tuple(map(int, mapping))
