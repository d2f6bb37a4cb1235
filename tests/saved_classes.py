"""The user's own classes in the files of data/, which name them by this module."""

import torch

from tritongrad import strided


class Sums(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (x * self.scale).cumsum(1)


class Task(Sums):
    def training_step(self, x):
        return (x * self.scale).cumsum(0)


def plus_one(method, x):
    return method(x) + 1


def doubled(module, x):
    return Sums.forward(module, x) * 2


class Copies(strided.Backend):
    def __init__(self):
        self.copies = 0

    def fill(self, dst, value):
        dst.fill_(value)

    def contiguous(self, src):
        return src.clone(memory_format=torch.contiguous_format)

    def strided_copy(self, dst, src, accumulate=False):
        self.copies += 1
        dst.copy_(dst + src if accumulate else src)
