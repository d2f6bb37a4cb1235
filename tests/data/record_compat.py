"""Records what the real libraries give for the calls that tests/compat makes, so that the tests need neither.

    micromamba create -p p3d -c conda-forge pytorch3d=0.7.4 'pytorch=*=cpu*'
    micromamba create -p pyg -c conda-forge pytorch_cluster=1.6.3 'pytorch=*=cpu*'
    p3d/bin/python tests/data/record_compat.py pytorch3d
    pyg/bin/python tests/data/record_compat.py pyg

Each writes a file of JSON beside this one. The first environment has Python 3.9.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch


def points(*shape, seed):
    """Scattered over the cube from -1 to 1 by integer arithmetic, so that every release of torch makes the same."""
    steps = torch.arange(torch.Size(shape).numel()) + 1000 * seed
    return ((steps * steps * 7919 + steps * 104729) % 10007 / 5003.5 - 1).view(shape)


def pytorch3d_calls(library, device):
    """Each call's name, and a function of the operands that get a gradient: two batches of clouds and their normals."""

    def on(values):
        return torch.tensor(values, device=device)

    first, second, weights = on([4, 2, 0, 3]), on([6, 2, 3, 0]), on([0.5, 2.0, 1.0, 0.0])
    chamfer, farthest = library.chamfer_distance, library.sample_farthest_points
    return {
        "knn_points": lambda x, y, *_: library.knn_points(x, y),
        "knn_points padded": lambda x, y, *_: library.knn_points(x, y, first, second, K=3, return_nn=True),
        "knn_points norm 1": lambda x, y, *_: library.knn_points(x, y, None, second, 1, 3),
        "knn_points K above P2": lambda x, y, *_: library.knn_points(x[:1], y[:1, :2], K=3, return_nn=True),
        "knn_gather": lambda x, y, u, v: library.knn_gather(v[..., :2], on([[[1, 0, 1]]] * 4), second),
        "ball_query": lambda x, y, *_: library.ball_query(x, y, first, second, 2, 1.5),
        "ball_query K above P2": lambda x, y, *_: library.ball_query(x[:1], y[:1], K=7, radius=1.5, return_nn=False),
        "ball_query at the radius": lambda x, y, *_: library.ball_query(x[:1].round(), y[:1].round(), K=3, radius=1),
        "sample_farthest_points": lambda x, y, *_: farthest(y, K=3),
        "sample_farthest_points padded": lambda x, y, *_: farthest(y[:3], second[:3], 7),
        "sample_farthest_points list": lambda x, y, *_: farthest(y[:3].double(), second[:3], [2, 4, 1]),
        "chamfer_distance": lambda x, y, *_: chamfer(x, y),
        "chamfer_distance normals": lambda x, y, u, v: chamfer(x, y, first, second, u, v),
        "chamfer_distance weights": lambda x, y, u, v: chamfer(x, y, first, None, u, v, weights),
        "chamfer_distance sums": lambda x, y, u, v: chamfer(x, y, None, second, u, None, weights, "sum", "sum", 1),
        "chamfer_distance each": lambda x, y, u, v: chamfer(x, y, first, second, u, v, None, None),
        "chamfer_distance Pointclouds": lambda x, y, u, v: chamfer(
            library.Pointclouds([x[0], x[1, :2]], [u[0], u[1, :2]]),
            library.Pointclouds([y[0, :3], y[1]], [v[0, :3], v[1]]),
        ),
    }


def pytorch3d_results(call, device="cpu"):
    """The outputs, and the gradients of a weighted sum of them."""
    operands = [points(4, rows, 3, seed=seed).to(device).requires_grad_() for seed, rows in enumerate((4, 6, 4, 6))]
    outputs = call(*operands)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    used = [each for each in outputs if each is not None and each.requires_grad]
    total = sum((each * points(*each.shape, seed=9).to(device)).sum() for each in used)
    return outputs + list(torch.autograd.grad(total, operands, allow_unused=True))


def pyg_calls(library, device):
    """Cloud 1 is skipped, cloud 3 has only queries, and cloud 4 has none."""
    x, y = points(14, 3, seed=0).to(device), points(6, 3, seed=1).to(device)
    of_x, of_y = (torch.tensor(each, device=device) for each in ([0] * 7 + [2] * 2 + [4] * 5, [0, 0, 0, 2, 2, 3]))
    line, thirty = torch.arange(4, device=device)[:, None] * 1.0, points(30, 2, seed=2).to(device)
    return {
        "knn": lambda: library.knn(x, y, 2),
        "knn batches": lambda: library.knn(x, y, 3, of_x, of_y),
        "knn batch_size": lambda: library.knn(x, y, 3, of_x, of_y, batch_size=7),
        "knn k above the points": lambda: library.knn(x[:2, 0], y[:, 0], 100),
        "knn no points": lambda: library.knn(x[:0], y, 2),
        "knn_graph": lambda: library.knn_graph(x, 3, of_x),
        "knn_graph loop": lambda: library.knn_graph(x, 2, None, True, "target_to_source"),
        "radius": lambda: library.radius(x, y, 1.2, of_x, of_y),
        "radius at the radius": lambda: library.radius(line, line, 2.0),
        "radius at rounded radii": lambda: torch.cat([library.radius(line * r, line[:1], r) for r in (0.1, 0.7)], 1),
        "radius_graph": lambda: library.radius_graph(x, 1.2, of_x),
        "radius_graph loop": lambda: library.radius_graph(x, 0.9, loop=True, flow="target_to_source"),
        "nearest": lambda: library.nearest(x, y),
        "nearest batches": lambda: library.nearest(x[:9], y[:5], of_x[:9], of_y[:5]),
        "fps": lambda: library.fps(x, random_start=False),
        "fps batches": lambda: library.fps(x, of_x.clamp(max=3).div(2).ceil().long(), 0.6, False),
        "fps count in fp32": lambda: torch.cat([library.fps(thirty[:25], None, r, False) for r in (0.28, 0.6)]),
    }


def _plain(x):
    if x is None:
        return None
    values = [round(each, 6) for each in x.flatten().tolist()]
    return {"dtype": str(x.dtype), "shape": list(x.shape), "values": values}


def _tensor(x):
    return x and torch.tensor(x["values"], dtype=getattr(torch, x["dtype"].removeprefix("torch."))).view(x["shape"])


def recorded(name):
    """The results of each call of one library."""
    results = json.loads(Path(__file__).with_name(f"{name}.json").read_text())
    return {case: list(map(_tensor, each)) for case, each in results.items()}


def main(name):
    if name == "pytorch3d":
        from pytorch3d import loss, ops, structures

        library = SimpleNamespace(
            **vars(ops), chamfer_distance=loss.chamfer_distance, Pointclouds=structures.Pointclouds
        )
        results = {case: pytorch3d_results(call) for case, call in pytorch3d_calls(library, "cpu").items()}
    else:
        import torch_cluster

        results = {case: [call()] for case, call in pyg_calls(torch_cluster, "cpu").items()}
    lines = [f'"{case}":{json.dumps(list(map(_plain, each)), separators=(",", ":"))}' for case, each in results.items()]
    Path(__file__).with_name(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
