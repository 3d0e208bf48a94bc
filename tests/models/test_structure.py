"""Which layers may be split as a pair. A wrong yes would give wrong results among ranks."""

import pytest
import torch
from torch import nn

import sonic
from sonic.models.outlines import families
from sonic.models.sites import find_sites
from sonic.models.trials.structure import find_structure
from tests.models.zoo import IDS, error, forced, mlp, on_meta, same_state, tiny, tiny_config


def outline(model):
    return find_structure("model", model, *find_sites(model), None, pairs=True).workload


def pairs(model):
    blocks = [stage.block for stage in outline(model).stages if stage.block]
    return ["attention" if block.is_attention else "mlp" for block in blocks]


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_a_config_alone_gives_the_structure_that_the_real_model_shows(kind):
    config = tiny_config(kind, dtype="float32")
    from_config = families.dense_workload("model", config.to_dict(), "config.json")
    found = outline(on_meta(config))
    assert from_config.stages == found.stages
    assert from_config.other_bytes == pytest.approx(found.other_bytes, rel=0.1)


@pytest.mark.parametrize("kind", ["opt", "gpt_neox", "bert"])
def test_other_architectures_pair_up_too(kind):
    assert pairs(on_meta(tiny_config(kind))) == ["attention", "mlp"] * 2


@pytest.mark.parametrize("kind", ["olmo2", "bloom", "phi3"])
def test_attention_that_cannot_run_on_some_heads_is_not_paired(kind):
    """One norms across heads, one has a slope for each, and one counts them in a shared config."""
    assert pairs(on_meta(tiny_config(kind))) == ["mlp"] * 2


class Between(nn.Module):
    def __init__(self, middle, also=lambda hidden: 0):
        super().__init__()
        self.first, self.last = nn.Linear(32, 768), nn.Linear(768, 32)
        self.middle, self.also = middle, also

    def forward(self, x):
        hidden = self.first(x)
        return self.last(self.middle(hidden)) + self.also(hidden)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "middle",
    [
        nn.Softmax(-1),
        nn.LayerNorm(768),
        nn.Sequential(nn.Unflatten(-1, (-1, 2)), nn.Softmax(-1), nn.Flatten(-2)),
        lambda h: h * h.square().mean(-1, keepdim=True).rsqrt(),
        lambda h: h.cumsum(-1),
        lambda h: h.flip(-1),
        lambda h: h + torch.arange(h.shape[-1]).to(h),
    ],
)
def test_whatever_mixes_hidden_features_prevents_a_pair(middle, dtype):
    assert pairs(Between(middle).to(dtype)) == []
    assert pairs(Between(nn.GELU()).to(dtype)) == ["mlp"]


@pytest.mark.gpu
def test_an_index_beyond_some_features_leaves_the_gpu_usable():
    order = torch.randperm(768, device="cuda")
    assert pairs(Between(lambda hidden: hidden[..., order]).cuda()) == []
    assert int(order.sum()) == 767 * 768 // 2


def test_hidden_features_that_escape_or_are_watched_prevent_a_pair():
    assert pairs(Between(nn.GELU(), also=lambda h: h.mean(-1, keepdim=True))) == []
    model = Between(nn.GELU())
    model.middle.register_forward_hook(lambda *_: None)
    assert pairs(model) == []


def test_layers_share_a_stage_only_while_their_input_is_unchanged():
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            return self.a(x) + self.b(x) + self.c(x.relu_())

    assert [len(stage.layers) for stage in outline(Three()).stages] == [2, 1]


def test_the_parts_of_a_model_are_tried_when_its_inputs_cannot_be_guessed():
    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = mlp(16, 64, 16), nn.Linear(16, 2)

        def forward(self, record):
            return self.head(self.inner(record.x))

    assert pairs(model := Picky()) == ["mlp"]
    assert "such as head, were not reached" in outline(model).notes[0]


@pytest.mark.parametrize(("kind", "shards"), [("qwen2", 2), ("qwen2", 4), ("gpt2", 3), ("phi3", 2)])
def test_one_process_emulates_any_split(kind, shards):
    with pytest.warns(sonic.SonicWarning, match="emulated"):
        before, report = forced(model := tiny(kind), "dgx-h100", shards=shards)
    assert (report.emulated, len(report.plan.pes)) == (True, shards)
    assert error(model(IDS).logits, before(IDS).logits) < 1e-5
    assert same_state(model.state_dict(), before.state_dict())
    model.load_state_dict((other := tiny(kind, "70%")).state_dict())
    assert error(model(IDS).logits, other(IDS).logits) < 1e-5
