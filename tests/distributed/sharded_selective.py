"""Checks of selective_scan on shards. Importing this adds them to `sharded_checks`."""

import pytest
import torch
from records import selective_loop
from sharded_checks import S0, S1, S2, R, agree, check, collectives, everywhere, place, randn

import tritongrad as tg


def _operands(batch, channels, groups):
    """B has `groups`, C does not vary with time, and the last is the initial state."""
    steps, states, each = (batch, channels, 3), (channels, 2), (channels,)
    shapes = steps, steps, states, (batch, groups, 2, 3), states, each, steps, each, (batch, *states)
    u, delta, A, *others = (randn(*shape) for shape in shapes)
    return [u, delta, -A.abs(), *others]


def _placed(mesh, along):
    """The placements of those operands, if u has these."""
    channels, batch = ([S0 if each == axis else R for each in along] for axis in (S1, S0))
    return [along, along, channels, batch, channels, channels, along, channels, along]


def _scan(function, **options):
    return lambda *x: function(*x[:8], True, True, initial=x[8], **options)


@check("even", "cut", "empty")
def selective_scan_keeps_shards_of_batch_and_channels(kind, mesh):
    """Shards of the channels hold whole groups, cut them, or are empty."""
    sizes = {"even": (2, 4, 2), "cut": (3, 9, 3), "empty": (1, 1, 1)}[kind]
    resets = torch.arange(3 * sizes[0]).view(-1, 3) % 4 == 1
    for along in [[S0], [S1]] if mesh.ndim == 1 else [[S0, S1], [S1, S1]]:
        ours = _scan(tg.selective_scan, resets=place(resets, mesh, everywhere(mesh, R)))
        results = agree(mesh, ours, _scan(selective_loop, resets=resets), _operands(*sizes), _placed(mesh, along))
        assert results[0].placements == results[1].placements == tuple(along)


@check(meshes=("2x2",))
def selective_scan_exchanges_nothing_and_gathers_time(mesh):
    placed = [place(x, mesh, each) for x, each in zip(_operands(2, 4, 2), _placed(mesh, [S0, S1]), strict=True)]
    assert collectives(_scan(tg.selective_scan), *placed)[0] == (0, 0)
    placements = [[S0, S2], *_placed(mesh, [S0, R])[1:]]
    agree(mesh, _scan(tg.selective_scan), _scan(selective_loop), _operands(2, 4, 2), placements, second=True)
    with pytest.raises(RuntimeError, match="delta must be"):
        tg.selective_scan(placed[0], placed[-1], *placed[2:5])
