"""Seeded random models whose code branches, writes in place and changes grad mode.

Each is optimised on one path, and then held against the dense model on all of them.
"""

import copy
import random
import warnings

import torch
from torch import nn

import sonic

WIDTH = 128
HEADS = 4
_POINTWISE = (nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU, lambda: nn.ReLU(inplace=True), nn.Identity)
_MIXERS = (
    lambda hidden: hidden.softmax(-1),
    lambda hidden: hidden - hidden.mean(-1, keepdim=True),
    lambda hidden: hidden.flip(-1),
    lambda hidden: hidden + 1,
)
_MODES = (torch.enable_grad, torch.no_grad, torch.inference_mode)


def _write(x, how):
    """The last two are invisible to the tensor's version counter."""
    if how == 0:
        x.mul_(1.5)
    elif how == 1 or x.is_cuda:
        x.data.add_(0.25)
    else:
        x.detach().numpy()[..., ::2] *= -1


class Block(nn.Module):
    """It takes its rare path on an option, on a large batch or on the input's values."""

    def __init__(self, rng):
        super().__init__()
        self.condition, self.mixer = rng.randrange(3), rng.choice(_MIXERS)
        self.hidden = rng.choice((128, 203, 256))
        self.tp_plan = {}

    def is_rare(self, x, option):
        return (option, len(x) > 4, bool(x.abs().max() > 20))[self.condition]


class Chain(Block):
    def __init__(self, rng):
        super().__init__(rng)
        middle = rng.choice((*_POINTWISE, lambda: nn.LayerNorm(self.hidden), nn.Sigmoid))()
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, self.hidden), middle, nn.Linear(self.hidden, WIDTH)
        )

    def forward(self, x, option):
        if self.is_rare(x, option):
            return self.layers[2](self.mixer(self.layers[:2](x)))
        return self.layers(x)


class Gated(Block):
    """Between its two projections it may write to their input, or leave grad mode.

    Its input also reaches the hidden features by a way that is no layer.
    """

    def __init__(self, rng):
        super().__init__(rng)
        self.gate, self.up = nn.Linear(WIDTH, self.hidden), nn.Linear(WIDTH, self.hidden)
        self.down = nn.Linear(self.hidden, WIDTH)
        self.write, self.is_declared = rng.randrange(3), rng.random() < 0.5
        if self.is_declared:
            self.tp_plan = {"gate": "colwise", "up": "colwise", "down": "rowwise"}

    def forward(self, x, option):
        is_rare, x = self.is_rare(x, option), x.clone()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_rare):
            gate = self.gate(x)
        if is_rare:
            _write(x, self.write)
        hidden = self.up(x).mul_(gate.sigmoid()) * x.mean(-1, keepdim=True).cos()
        return self.down(self.mixer(hidden) if is_rare and not self.is_declared else hidden)


class Attention(Block):
    def __init__(self, rng):
        super().__init__(rng)
        self.num_heads, self.norm = HEADS, nn.RMSNorm(WIDTH // HEADS)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.is_declared = rng.random() < 0.5
        if self.is_declared:
            others = {"norm": "replicated_with_grad_allreduce", "out": "rowwise"}
            self.tp_plan = dict.fromkeys("qkv", "colwise") | others

    def forward(self, x, option):
        is_rare = self.is_rare(x, option)
        inputs = (self.q, x), (self.k, x.flip(1) if is_rare else x), (self.v, x)
        q, k, v = (f(y).unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for f, y in inputs)
        weights = (self.norm(q) @ k.mT).softmax(-1)
        if is_rare and not self.is_declared:
            weights = weights.mean(1, keepdim=True)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class DeadFeatures(Block):
    """Most of its hidden features are zero, but only on the usual path."""

    def __init__(self, rng):
        super().__init__(rng)
        self.up, self.down = nn.Linear(WIDTH, 512, bias=False), nn.Linear(512, WIDTH)
        self.up.weight.data[100:] = 0
        self.shift = nn.Parameter(torch.randn(512))

    def forward(self, x, option):
        hidden = self.up(x).tanh()
        return self.down(hidden + self.shift if option or len(x) > 4 else hidden)


class Network(nn.Module):
    def __init__(self, rng):
        super().__init__()
        kinds = rng.choices((Chain, Gated, Attention, DeadFeatures), k=rng.randint(2, 4))
        self.blocks = nn.ModuleList(kind(rng) for kind in kinds)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in kinds)
        self.order = [*range(len(kinds)), rng.randrange(len(kinds))]

    def forward(self, x, option=False):
        for index in self.order:
            x = x + self.blocks[index](x + self.norms[index](x), option).relu_()
        return x


def worst_errors(seed, device, *, shards):
    """Returns the largest relative errors of the outputs and of the gradients, and the report."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = Network(rng).double().train(rng.random() < 0.2)
    sonic.prune_(model, rng.choice(("2:4", "70%", "dense")))
    dense = copy.deepcopy(model).to(device)
    declared = enumerate(block.tp_plan.items() for block in model.blocks)
    tp_plan = {f"blocks.{i}.{name}": style for i, plan in declared for name, style in plan}
    example = (torch.randn(2, 3, WIDTH).double(),) if rng.random() < 0.7 else None
    outputs, gradients = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sonic.SonicWarning)
        options = {"shards": shards, "device": device, "force": True, "tp_plan": tp_plan}
        report = sonic.optimize(model, "dgx-h100", example_inputs=example, **options)
        for batch, scale, option in ((2, 1, False), (2, 1, True), (6, 1, False), (1, 30, False)):
            x = (scale * torch.randn(batch, 3, WIDTH)).double().to(device)
            for mode in _MODES:
                with mode():
                    outputs.append(_error(model(x, option), dense(x, option)))
            found, expected = (_gradients(one, x, option) for one in (model, dense))
            gradients += [_error(found[name], expected[name]) for name in found]
    return max(outputs), max(gradients), report


def _gradients(model, x, option):
    """Of the input and of every parameter that the model still has."""
    leaves = {"x": x.clone().requires_grad_(), **dict(model.named_parameters())}
    loss = model(leaves["x"], option).square().sum()
    found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def _error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm().clamp(min=1))
