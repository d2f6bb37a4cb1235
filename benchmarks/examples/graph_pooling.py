"""A graph classifier that keeps the better half of each graph's nodes. It needs `torch_geometric`."""

import torch
from torch import Tensor, nn

KINDS, WIDTH, CLASSES = 32, 128, 2


class Classifier(nn.Module):
    def __init__(self) -> None:
        from torch_geometric.nn import GraphConv, MeanAggregation, TopKPooling

        super().__init__()
        self.before, self.pool, self.after = GraphConv(KINDS, WIDTH), TopKPooling(WIDTH), GraphConv(WIDTH, WIDTH)
        self.readout, self.head = MeanAggregation(), nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, edges: Tensor, graph_of: Tensor, labels: Tensor) -> Tensor:
        x, edges, _, graph_of, *_ = self.pool(self.before(x, edges).relu(), edges, batch=graph_of)
        x = self.readout(self.after(x, edges).relu(), graph_of, dim_size=len(labels))
        return nn.functional.cross_entropy(self.head(x), labels)


def build(device: str, toy: bool) -> tuple[nn.Module, Tensor, Tensor, Tensor, Tensor]:
    graphs, nodes, degree = (2, 4, 2) if toy else (256, 256, 8)
    with torch.device(device):
        # One-hot features sum exactly in any order, so every run keeps the same nodes.
        x = nn.functional.one_hot(torch.randint(KINDS, (graphs * nodes,)), KINDS).float()
        edges = torch.randint(nodes, (2, graphs, nodes * degree)) + nodes * torch.arange(graphs)[:, None]
        graph_of, labels = torch.arange(graphs * nodes) // nodes, torch.randint(CLASSES, (graphs,))
    return Classifier().to(device), x, edges.flatten(1), graph_of, labels
