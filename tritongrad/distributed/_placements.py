"""Applying a rule to placements.

A rule is applied to one mesh dimension at a time. That covers what one mapping cannot say: `Partial`, and an axis that
is sharded on several mesh dimensions. Only global facts are consulted, so every rank decides alike.
"""

from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tritongrad.distributed._rules import Mapping, Rule, to_mapping, to_placements

Placements = tuple[Placement, ...]


def check_mesh(mesh: DeviceMesh, *grads: Any) -> None:
    for grad in grads:
        if grad is not None and mesh_of([grad]) != mesh:
            raise RuntimeError(f"a result and its gradient are on different meshes: {mesh} and {grad.device_mesh}")


def mesh_of(operands: Sequence[Any]) -> DeviceMesh:
    for x in operands:
        if not isinstance(x, DTensor):
            hint = "Give every tensor a placement first, with DTensor.from_local or distribute_tensor."
            error = RuntimeError if hasattr(x, "requires_grad") else TypeError
            raise error(f"a DTensor cannot be mixed with a plain {type(x).__name__}. {hint}")
        if x.device_mesh != operands[0].device_mesh:
            raise RuntimeError(f"the operands are on different meshes: {operands[0].device_mesh} and {x.device_mesh}")
    return operands[0].device_mesh


def supported(x: DTensor) -> Placements:
    """x's placements, with Replicate for those that no rule describes."""
    if all(type(each) in (Shard, Replicate) or each.is_partial() for each in x.placements):
        return tuple(each if type(each) in (Shard, Partial) else Replicate() for each in x.placements)
    # A strided shard changes the meaning of the shards beside it.
    return (Replicate(),) * len(x.placements)


def _placed(columns: Sequence[Sequence[Mapping]]) -> list[Placements]:
    """From the tensors' mappings on each mesh dimension alone, to each tensor's placements."""
    return [tuple(to_placements(mapping, 1)[0] for mapping in row) for row in zip(*columns, strict=True)]


def for_forward(rule: Rule, operands: Sequence[DTensor]) -> tuple[list[Placements], list[Placements]]:
    """The placements of the inputs and of the outputs, none of them Partial."""
    given = [supported(x) for x in operands]
    unsharded = [(-1,) * x.ndim for x in operands]
    # Where operands disagree, the largest stays where it is.
    order = sorted(range(len(operands)), key=lambda at: -operands[at].numel())
    chosen = []
    for mesh_dim in range(len(given[0])):
        for at in order:
            mapping = to_mapping([given[at][mesh_dim]], operands[at].ndim)
            layouts = rule.infer_forward(*unsharded[:at], mapping, *unsharded[at + 1 :])
            if 0 in layouts.inputs[at]:
                break
        chosen.append(layouts)
    return _placed([each.inputs for each in chosen]), _placed([each.outputs for each in chosen])


def for_backward(
    rule: Rule, grads: Sequence[DTensor | None], earlier: Placements | None
) -> tuple[Placements, list[Placements]]:
    """The placements of the gradients of a view's base and of its outputs, which may be any that the rule allows.

    The base keeps the shards of `earlier`, its layout in forward. Elsewhere it follows the incoming gradients.
    """
    given = [None if grad is None else supported(grad) for grad in grads]
    used = [each for each in given if each is not None]
    chosen = []
    partials: list[Placement | None] = []
    for mesh_dim in range(len(used[0])):
        if earlier is not None and earlier[mesh_dim].is_shard():
            chosen.append(rule.infer_forward(to_mapping([earlier[mesh_dim]], len(rule._inputs[0]))))
            partials.append(None)
            continue
        mappings = (
            to_mapping([] if each is None else [each[mesh_dim]], len(labels))
            for each, labels in zip(given, rule._outputs, strict=True)
        )
        chosen.append(rule.infer_backward(*mappings))
        # Overlapping views add their gradients, which commutes only with these reductions.
        pending = used[0][mesh_dim]
        linear = pending in (Partial("sum"), Partial("avg")) and all(each[mesh_dim] == pending for each in used)
        partials.append(pending if linear else None)
    (base,), outputs = _placed([each.inputs for each in chosen]), _placed([each.outputs for each in chosen])
    return with_partials(base, partials), [with_partials(each, partials) for each in outputs]


def with_partials(placements: Placements, source: Sequence[Placement | None]) -> Placements:
    return tuple(new if type(new) is Partial else old for old, new in zip(placements, source, strict=True))


def of_gradient(placements: Placements, beside: Sequence[Placements]) -> Placements:
    """For a tensor that is used with tensors placed as in `beside`.

    Where it is replicated and they are sharded, each rank computes only its own part of the gradient.
    """
    return tuple(
        Partial() if each.is_replicate() and any(other[mesh_dim].is_shard() for other in beside) else each
        for mesh_dim, each in enumerate(placements)
    )


def sharded_axes(placements: Placements) -> set[int]:
    return {each.dim for each in placements if isinstance(each, Shard)}
