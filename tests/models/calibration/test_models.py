"""Calibration is right for models of any structure, and for batches of any form."""

import copy
import gc
import warnings
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sonic
from sonic.models.calibration import replay, session, solver, tiles
from sonic.models.linears import find_linears
from sonic.models.prune import model as pruning
from tests.models.calibration.cases import (
    Residual,
    correlated,
    deep,
    fits,
    gain,
    output_error,
    tokens,
)
from tests.models.experts.mixtures import QUICK_FIRST, matrices, mixture
from tests.models.zoo import error, from_config, same_state, tiny_config

pytestmark = pytest.mark.filterwarnings("error::sonic.SonicWarning")
X, HELD_OUT = correlated(512, 16), correlated(128, 16, seed=1)
NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
FAMILIES = {
    "llama": NARROW | {"initializer_range": 0.1},
    "gpt2": {"n_embd": 32, "n_head": 2},
    "bert": NARROW,
    "t5": {"d_model": 32, "d_ff": 64, "num_heads": 2},
    "gemma3_text": NARROW
    | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "opt": NARROW | {"ffn_dim": 64, "word_embed_proj_dim": 32},
}
EACH_FAMILY = [
    one if one in ("gpt2", "t5") else pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES
]


def family(kind):
    torch.manual_seed(0)
    return from_config(tiny_config(kind, **FAMILIES[kind]))


def padded(kind, seed, filler=0):
    """Pads both inputs of an encoder-decoder to one length, under different masks."""
    real = torch.arange(16) < torch.tensor([16, 12, 9, 5, 16, 3, 14, 8])[:, None]
    batch = {"input_ids": tokens(8, seed=seed).where(real, filler), "attention_mask": real.long()}
    if kind == "t5":
        ids = tokens(8, seed=seed + 50).where(real.flip(0), filler)
        batch |= {"decoder_input_ids": ids, "decoder_attention_mask": real.flip(0).long()}
    return batch


def weights(model):
    return torch.cat([one.weight().flatten() for one in find_linears(model)[0]])


def pruned(model, batches, sparsity="2:4"):
    return sonic.prune_(copy.deepcopy(model), sparsity, calibration=batches)


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts a model of two blocks as a deep one is cut."""
    monkeypatch.setattr(replay, "BLOCK_LAYERS", 7)


@pytest.mark.parametrize("kind", EACH_FAMILY)
def test_blocks_apart_give_what_the_whole_model_gives_and_padding_has_no_say(kind, monkeypatch):
    model = family(kind)
    monkeypatch.setattr(replay, "BLOCK_LAYERS", 100)
    whole = pruned(model, [padded(kind, seed) for seed in (0, 1)])
    monkeypatch.setattr(replay, "BLOCK_LAYERS", {"gpt2": 4, "t5": 10}.get(kind, 7))
    other_padding = [padded(kind, seed, filler=33) for seed in (0, 1)]
    held_out = {key: one for key, one in padded(kind, 2, filler=3).items() if "mask" not in key}
    assert gain(model, other_padding, held_out) < 0.8
    assert all(fits(one.weight()) for one in find_linears(model)[0] if one.is_prunable)
    assert error(weights(model), weights(whole)) < 1e-4


def test_a_layer_makes_up_for_the_layers_before_it(monkeypatch):
    model = deep()
    with_drift = output_error(pruned(model, [X]), model, HELD_OUT)
    add = solver.Moments.add
    monkeypatch.setattr(solver.Moments, "add", lambda self, x, _, real: add(self, x, None, real))
    assert with_drift < 0.9 * output_error(pruned(model, [X]), model, HELD_OUT)


def test_each_block_runs_a_few_times_however_deep_the_model_is():
    model = deep(count=20)
    calls = Counter()
    for block in model:
        block.down.register_forward_hook(lambda layer, *_: calls.update([layer]))
    sonic.prune_(model, "2:4", calibration=[X])
    assert len(calls) == 20
    assert max(calls.values()) <= 7


def test_only_the_weights_and_inputs_of_the_block_in_hand_are_kept(monkeypatch):
    fetched, held = [], []
    fetch, moments = replay.Parked.fetch, session.Session._moments

    def watched_fetch(self):
        fetched.append(weakref.ref(tensor := fetch(self)))
        return tensor

    def watched_moments(self, *args):
        held.append((len(self.taps.weights), sum(one() is not None for one in fetched)))
        return moments(self, *args)

    monkeypatch.setattr(replay.Parked, "fetch", watched_fetch)
    monkeypatch.setattr(session.Session, "_moments", watched_moments)
    gc.disable()
    try:
        sonic.prune_(deep(count=20), "2:4", calibration=X.split(256))
    finally:
        gc.enable()
    assert len(held) == 40
    assert max(tried for tried, _ in held) == 2
    assert max(inputs for _, inputs in held) == 0


def test_padding_has_no_say_in_the_choice_of_tiles(small_blocks, monkeypatch):
    losses = []
    least_share = tiles.least_share
    monkeypatch.setattr(
        tiles, "least_share", lambda own, share: losses.append(own) or least_share(own, share)
    )
    for filler in (0, 33):
        pruned(family("llama"), [padded("llama", 0, filler)], "2:4@50%")
    assert error(*losses) < 1e-5


def test_layers_that_read_one_input_share_a_hessian(monkeypatch):
    made = []
    monkeypatch.setattr(session, "Moments", lambda *args: made.append(1) or solver.Moments(*args))
    sonic.prune_(family("llama"), "2:4", calibration=[tokens(4)])
    assert len(made) == 2 * 4


class InPlace(Residual):
    def forward(self, x):
        x += self.down(self.up(x).relu_())
        return x


def test_blocks_that_write_to_their_inputs_are_fitted_alike():
    x = X.clone()
    assert weights(pruned(deep(InPlace), [x])).equal(weights(pruned(deep(), [X])))
    assert x.equal(X)


class Wired(nn.Module):
    """Has a long skip, code between its blocks, a block used thrice and one for some batches."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(deep())

    def forward(self, x, is_long=True):
        first = x = self.blocks[0](x)
        for block in self.blocks[1 : 8 if is_long else 7]:
            x = block(x).tanh()
        for _ in range(3):
            x = self.blocks[8](x)
        return self.blocks[0](x + first)


def test_any_wiring_of_blocks_is_followed():
    model = Wired()
    assert gain(model, [(X[:256], False), {"x": X[256:]}], HELD_OUT) < 0.7
    assert all(fits(one.weight()) for one in find_linears(model)[0])


def test_a_shared_layer_is_fitted_to_all_its_calls():
    class Twice(nn.Sequential):
        def forward(self, a, b):
            return self[0](a) + self[0](b)

    layer = nn.Linear(16, 8)
    twice = pruned(Twice(layer), [(X, HELD_OUT.repeat(4, 1))])
    once = pruned(nn.Sequential(layer), [X, HELD_OUT.repeat(4, 1)])
    assert weights(twice).equal(weights(once))


def test_blocks_that_share_hidden_state_are_run_as_a_whole():
    class Scaled(Residual):
        def forward(self, x):
            return super().forward(x) * self.scales

    class Setting(nn.Sequential):
        def forward(self, x):
            for block in self:
                block.scales = x[:, :1].sigmoid() + 0.5
            return super().forward(x)

    with pytest.warns(sonic.SonicWarning, match="runs the whole model"):
        assert gain(Setting(*deep(Scaled)), [X[:200], X[200:]], HELD_OUT) < 0.7


def test_a_kv_cache_that_blocks_write_to_is_replayed_as_it_was(small_blocks):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = family("llama")

        def forward(self, ids):
            return self.inner(ids, use_cache=True).logits

    cached = sonic.prune_(Cached(), "2:4", calibration=[tokens(8)], exclude="inner.lm_head")
    assert error(weights(cached), weights(pruned(family("llama"), [tokens(8)]))) < 1e-4


def test_torchs_own_encoder_is_fitted_with_its_projection_and_without_padding():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1, enable_nested_tensor=False
    ).eval()
    is_padding = torch.arange(16) >= torch.randint(4, 17, (32, 1))
    x = X.view(32, 16, 16)
    batches = [
        {"src": one, "src_key_padding_mask": is_padding}
        for one in (x, x.masked_fill(is_padding[..., None], 9))
    ]
    with pytest.warns(sonic.SonicWarning, match="in_proj_weight is in no linear layer") as caught:
        first, second = (pruned(model, [batch]) for batch in batches)
    assert len(caught) == 2
    assert error(weights(first), weights(second)) < 1e-4
    assert fits(first.layers[0].self_attn.out_proj.weight)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("kind", QUICK_FIRST)
def test_each_expert_is_fitted_to_its_own_tokens(kind):
    model = mixture(kind, hidden_size=32, intermediate_size=32, moe_intermediate_size=32).bfloat16()
    others = [one.name for one in find_linears(model)[0] if one.is_prunable]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no calibration token")
        assert gain(model, [tokens(16)], tokens(4, seed=1), exclude=others) < 0.7
        assert all(map(fits, matrices(model, kind)))
        assert (
            gain(model, [tokens(16)], tokens(4, seed=1), sonic.quantize_, "int4", exclude=others)
            < 0.9
        )
        assert all(map(fits, matrices(model, kind)))
        assert gain(model, [tokens(16)], tokens(4, seed=1), how="1:4", exclude=others) < 0.8
    assert all(fits(one, 1) for one in matrices(model, kind))


def test_an_expert_that_sees_no_token_is_pruned_by_magnitude():
    model = mixture("gpt_oss", hidden_size=32, intermediate_size=32)
    model.model.layers[0].mlp.router.bias.data[3] = -100
    expected = sonic.prune(matrices(model, "gpt_oss")[3], "2:4")
    with pytest.warns(sonic.SonicWarning, match=r"reached .*gate_up_proj\[3\]"):
        sonic.prune_(model, "2:4", calibration=[tokens(8)])
    torch.testing.assert_close(matrices(model, "gpt_oss")[3], expected)


class TwoBranches(nn.Module):
    """Its weights are alike in size, and only the code after them says which matters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.loud, self.quiet = nn.Linear(256, 128), nn.Linear(256, 128)

    def forward(self, x):
        return self.loud(x) + 0.01 * self.quiet(x)


@pytest.mark.parametrize(("share", "expected"), [(25, [0, 1]), (50, [0, 2]), (75, [1, 2])])
def test_tiles_go_where_they_change_the_models_output_least(share, expected):
    with torch.inference_mode():
        model = sonic.prune_(TwoBranches(), f"2:4@{share}%", calibration=[correlated(256, 256)])
    layers = model.loud, model.quiet
    assert [sum(map(fits, one.weight.split(128, 1))) for one in layers] == expected
    assert sum(int((one.weight == 0).sum()) for one in layers) == sum(expected) * 128 * 64


def test_tiles_are_chosen_even_for_a_model_without_gradients():
    model = TwoBranches()
    model.register_forward_hook(lambda _, __, y: y.argmax(1))
    with pytest.warns(sonic.SonicWarning, match="gives no gradients"):
        sonic.prune_(model, "2:4@50%", calibration=[correlated(256, 256)])
    assert (weights(model) == 0).float().mean() == 0.25


def test_every_form_of_batch_gives_the_same_weights():
    model, ids = family("gpt2"), tokens(8)
    encoding = pytest.importorskip("transformers").BatchEncoding({"input_ids": ids})

    def reusing():
        buffer = ids.clone()
        yield buffer
        buffer.zero_()

    loader = DataLoader(TensorDataset(ids), batch_size=8)
    forms = [ids, encoding, [(ids,)], loader, [{"input_ids": ids, "labels": ids}], reusing()]
    expected = weights(pruned(model, [ids]))
    assert all(weights(pruned(model, form)).equal(expected) for form in forms)


def test_a_model_in_training_keeps_its_mode_statistics_gradients_and_random_state():
    model = nn.Sequential(Residual(), nn.BatchNorm1d(16), nn.Dropout(0.5), Residual())
    model[3].eval()
    expected = pruned(copy.deepcopy(model).eval(), [X], "2:4@50%")
    parameters, random = list(model.parameters()), torch.get_rng_state()
    attributes = [set(vars(one)) for one in model.modules()]
    with torch.autocast("cpu"):
        sonic.prune_(model, "2:4@50%", calibration=[X])
    assert same_state(model.state_dict(), expected.state_dict())
    assert [one.training for one in model] == [True, True, True, False]
    assert [set(vars(one)) for one in model.modules()] == attributes
    assert all(
        a is b and a.requires_grad and a.grad is None
        for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert torch.get_rng_state().equal(random)


@pytest.mark.parametrize(
    ("change", "how", "where", "name"),
    [
        (sonic.prune_, "2:4", session, "Curvature"),
        (sonic.quantize_, "int4", session, "Curvature"),
        (sonic.prune_, "2:4", pruning, "_store"),
    ],
)
def test_an_interrupt_leaves_the_model_as_it_was(change, how, where, name, monkeypatch):
    model = deep(count=2).half()
    before = copy.deepcopy(model.state_dict())
    steps = [getattr(where, name)] * 3

    def interrupted(*args):
        if not steps:
            raise KeyboardInterrupt
        return steps.pop()(*args)

    monkeypatch.setattr(where, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        change(model, how, calibration=[X.half()])
    assert same_state(model.state_dict(), before)
    assert not any("forward" in vars(one) for one in model.modules())


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "calibration is empty"),
        (3, "calibration is a int"),
        ("text", "calibration is a str"),
        (["text"], "batch 0 of calibration is a str. Tokenise"),
        ([X, X[:, :5]], r"fails on batch 1 of calibration, which has torch.float32 \[512, 5\]"),
        ([X * torch.nan], "the input of 0.up has NaN"),
    ],
)
def test_bad_calibration_is_refused(calibration, message):
    with pytest.raises(sonic.SonicError, match=message):
        sonic.prune_(deep(count=1), "2:4", calibration=calibration)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_a_lack_of_memory_is_refused_with_its_own_remedy(hook):
    def run_out(*_):
        raise torch.OutOfMemoryError

    model = deep(count=2)
    getattr(model[1], hook)(run_out)
    with pytest.raises(sonic.SonicError, match=r"ran out of memory .* Give smaller batches"):
        sonic.prune_(model, "2:4@50%", calibration=[X])
    assert weights(model).all()


def test_a_share_of_no_layers_changes_nothing():
    assert weights(sonic.prune_(deep(count=1), "2:4@50%", calibration=[X], exclude="*")).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused_or_passed_over():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(16, 16)))
    with pytest.raises(sonic.SonicError, match="the model is TorchScript"):
        sonic.prune_(scripted, "2:4")
    model = nn.Sequential(scripted, nn.Linear(16, 16))
    with pytest.warns(sonic.SonicWarning, match="0.0 is TorchScript"):
        sonic.prune_(model, "2:4", calibration=[X])
    assert fits(model[1].weight)


def test_a_tensor_takes_no_calibration():
    with pytest.raises(sonic.SonicError, match="calibration is for a model"):
        sonic.prune_(torch.ones(4, 16), "2:4", calibration=[X])


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.0, 0.6])
def test_a_model_on_a_gpu_is_fitted_whether_tensors_wait_there_or_on_the_host(
    share, small_blocks, monkeypatch
):
    monkeypatch.setattr(replay, "_GPU_SHARE", share)
    warnings.filterwarnings("ignore", "no calibration token")
    for model in (family("llama"), mixture("mixtral")):
        model.to("cuda", torch.bfloat16)
        batches, held_out = [padded("llama", seed) for seed in range(4)], tokens(8, seed=9).cuda()
        assert gain(model, batches, held_out, how="2:4@75%") < 0.8
        assert gain(model, batches, held_out, sonic.quantize_, "int4") < 0.9
