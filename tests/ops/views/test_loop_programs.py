"""Seeded random programs of loops, writes, hooks and Functions give the same results with the switch as without.

The hooks and Functions overwrite gradients and reuse their memory. Where that spoils torch's result, ours is alike.
"""

import random

import torch

import tritongrad

ALL = slice(None)


class Negated(torch.autograd.Function):
    """Backward overwrites its incoming gradient, or writes into a workspace that all calls on one shape share."""

    @staticmethod
    def forward(ctx, x, workspaces):
        ctx.workspaces = workspaces
        return -x

    @staticmethod
    def backward(ctx, grad):
        if torch.is_grad_enabled() or 0 in grad.stride():
            return -grad, None
        if ctx.workspaces is None:
            return grad.neg_(), None
        return ctx.workspaces.setdefault(grad.shape, torch.empty_like(grad)).copy_(-grad), None


def negate_in_place(grad):
    if grad is not None and 0 not in grad.stride() and not torch.is_grad_enabled():
        grad.neg_()


class Program:
    """Its numbers are small integers, so every sum is exact."""

    def __init__(self, seed, device, take):
        self.rng, self.numbers, self.device = random.Random(seed), torch.Generator().manual_seed(seed), device
        self.shape = [self.rng.choice([1, 2, 3]) for _ in range(self.rng.randint(1, 3))]
        self.dim = self.rng.randrange(len(self.shape))
        self.shape[self.dim] = self.rng.randint(8, 24)
        self.leaves = [self.integers(self.shape).requires_grad_() for _ in range(2)]
        self.tensors = [*self.leaves, self.leaves[0] * 2, self.leaves[1][...] + 1, self.integers(self.shape)]
        self.seen, self.terms, self.views, self.kept = [], [], [], {}
        self.sums, self.workspaces, self.take = {}, {}, take

    def integers(self, shape):
        return torch.randint(-2, 3, shape, generator=self.numbers).to(self.device, torch.float64)

    def attempt(self, action, *args):
        try:
            self.seen.append(action(*args))
        except (RuntimeError, IndexError) as error:
            self.seen.append(type(error))

    def key(self, length):
        """From a position to a key, in one of its spellings."""
        before, after = (ALL,) * self.dim, (ALL,) * (len(self.shape) - 1 - self.dim)
        head, tail = self.rng.choice([(before, ()), ((...,), after), ((*before, None), (...,)), (before, (None,))])
        return lambda t: (*head, slice(t, t + length) if length else t, *tail)

    def use(self, x):
        self.terms.append((x * self.integers(x.shape)).sum())

    def carelessly(self, x):
        """`x`, or a function of it, whose gradient is overwritten or lies in memory that is reused."""
        kind = self.rng.random()
        if kind < 0.2 and (x.grad_fn or x.requires_grad):
            x.register_hook(negate_in_place)
        return Negated.apply(x, self.workspaces if kind < 0.8 else None) if kind > 0.6 else x

    def accumulate(self, x):
        """Add to the running sum of that shape. A sum gives one and the same gradient to both its terms."""
        self.sums[x.shape] = self.carelessly(self.sums.get(x.shape, 0) + x)

    def hook(self, x):
        name, flips = len(self.seen), self.rng.random() < 0.3
        # torch crashes if the hook is what makes it renew the node of a view.
        if x.grad_fn or x.requires_grad:  # what it keeps is looked at in the end
            x.register_hook(
                lambda grad: self.kept.update({name: grad}) or (-grad if flips and grad is not None else None)
            )

    def read(self, x, key):
        view = x[key]
        self.views.append(view)
        if (kind := self.rng.random()) < 0.9:
            (self.use if kind < 0.3 else self.accumulate)(self.carelessly(view))
        if self.rng.random() < 0.1:
            self.accumulate(x)
        return view.tolist(), view.stride(), view.storage_offset(), view.requires_grad, view._base is x

    def write(self, out, key, earlier):
        source, kind = self.rng.choice(self.tensors), self.rng.random()
        out[key] = (
            1 if kind < 0.1 else source[key].sum() if kind < 0.2 else source[key] - out[earlier].sum() * (kind < 0.5)
        )
        return out._version

    def pieces(self):
        rng, x, size = self.rng, self.rng.choice(self.tensors), self.shape[self.dim]
        keys = [self.key(rng.choice([0, 1]))(t) for t in rng.sample(range(size), 4)]
        for piece in x.tensor_split(size // 2, self.dim) if rng.random() < 0.5 else self.take(x, *keys):
            self.accumulate(self.carelessly(piece))

    def disturb(self):
        rng, x = self.rng, self.rng.choice(self.tensors)
        view = rng.choice(self.views[-3:] or [x])
        action = rng.choice([self.use, self.hook, self.hook, lambda x: x.neg_().tolist(), self.differentiate])
        with torch.set_grad_enabled(action == self.use or rng.random() < 0.9):
            return action(rng.choice([x, view]))

    def differentiate(self, x):
        some = [term for term in self.terms if self.rng.random() < 0.5]
        total = sum(some, self.leaves[0].sum() + self.leaves[1].sum())
        options = {"retain_graph": True, "create_graph": self.rng.random() < 0.2}
        return [grad.tolist() for grad in torch.autograd.grad(total, self.leaves, **options)]

    def loop(self):
        rng, size = self.rng, self.shape[self.dim]
        length = rng.choice([0, 0, 0, 1, 2])
        positions = range(rng.choice([0, 0, 1]), size - rng.choice([0, 0, 3]), length or 1)[:: rng.choice([1, 1, -1])]
        reads = [(rng.choice(self.tensors), self.key(length), rng.choice([0, 0, 1])) for _ in range(rng.randint(0, 2))]
        out, target = rng.choice(self.tensors[2:]) if rng.random() < 0.5 else None, self.key(length)
        for t in positions:
            for x, key, back in reads:
                self.attempt(self.read, x, key(t - back * (length or 1)))
            if out is not None:
                self.attempt(self.write, out, target(t), target(t - 1))
            if rng.random() < 0.08:
                self.attempt(self.disturb)

    def run(self):
        for _ in range(self.rng.randint(1, 3)):
            self.loop() if self.rng.random() < 0.8 else self.attempt(self.pieces)
        for x in [*self.sums.values(), *(x for x in self.tensors + self.views[-2:] if self.rng.random() < 0.5)]:
            self.attempt(self.use, x)
        self.attempt(sum(self.terms, torch.zeros((), requires_grad=True)).backward)
        watched = [*self.tensors, *(x.grad for x in self.leaves), *(self.kept[name] for name in sorted(self.kept))]
        return self.seen, [None if x is None else x.tolist() for x in watched]


def check_programs(seeds, device):
    with tritongrad.record() as calls:
        for seed in seeds:
            with tritongrad.enabled():
                ours = Program(seed, device, tritongrad.views).run()
            assert ours == Program(seed, device, lambda x, *keys: [x[key] for key in keys]).run(), f"seed {seed}"
    return sum(call.path != "torch" for call in calls)


def test_small_tensors(counting):
    with tritongrad.routing("auto"):
        assert not check_programs(range(20), "cpu")


def test_large_tensors(counting, any_size):
    assert check_programs(range(20, 200), "cpu") > 2000 and counting.written


def test_with_no_size_rule(counting):
    with tritongrad.routing("always"):
        assert check_programs(range(200, 320), "cpu") > 1000 and counting.written


def test_on_the_kernels(rig):
    assert check_programs(range(320, 324), rig.device) and rig.work
