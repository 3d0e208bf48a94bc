import copy
import gc
import json
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune

import sonic
from sonic.kernels.gemm.dispatch import Product
from sonic.models import optimize
from tests.models.zoo import (
    GPU,
    IDS,
    ON_CPU,
    by_name,
    error,
    forced,
    mlp,
    rewritten,
    same_state,
    tiny,
)


def test_only_a_layer_that_is_predicted_to_gain_is_rewritten():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4096, 2048), nn.Linear(2048, 1024), nn.Linear(1024, 8)).half()
    for layer in (model[0], model[2]):
        sonic.prune_(layer.weight, "2:4")
    kept, x = [model[1].weight, model[2].weight], torch.randn(4, 4096).half()
    before, report = forced(model, force=False)

    assert rewritten(report) == ["0"]
    assert [type(layer) for layer in model[1:]] == [nn.Linear, nn.Linear]
    assert all(layer.weight is weight for layer, weight in zip(model[1:], kept, strict=True))
    first = report.layers[0]
    assert (first.pattern, first.census["2:4"]) == ("2:4", 512)
    assert first.seconds < first.dense_seconds
    assert first.nbytes == first.dense_bytes * 9 // 16
    assert error(model(x), before.double()(x.double())) < 2e-3


@pytest.mark.parametrize("sparsity", ["2:4", "1:4", "4:8", "2:8", "2:4@50%", "70%", "99%"])
def test_the_pattern_is_found_from_the_values(sparsity):
    model, x = mlp(256, 512, 256, sparsity=sparsity), torch.randn(3, 5, 256)
    before, report = forced(model, example_inputs=(x,), sparsity=sparsity)
    assert [layer.pattern for layer in report.layers] == [sparsity] * 2
    assert rewritten(report) == ["0", "2"]
    assert error(model(x), before(x)) < 1e-5
    assert report.relative_error < 1e-6 < report.allowed_error < 1e-3


def test_a_layer_that_breaks_its_declared_pattern_stays_dense_and_the_place_is_named():
    model = mlp(256, 256, 256)
    model[2].weight.data[130, 40:44] = 1
    model[2].weight.data[200, :4] = 1
    _, report = forced(model, sparsity="2:4")
    assert rewritten(report) == ["0"]
    entry = json.loads(report.to_json())["layers"][1]
    assert (entry["decision"], entry["violation"]["position"]) == ("dense", [130, 40])
    assert "declared 2:4, but a group has 4 nonzeros at row 130, column 40" in str(report)


@pytest.mark.parametrize(
    ("actual", "declared", "words"),
    [("50%", "70%", "only 50.0% of its entries"), ("2:4@50%", "2:4@75%", "only 50% of its tiles")],
)
def test_a_declared_share_is_checked(actual, declared, words):
    _, report = forced(mlp(256, 256, 256, sparsity=actual), sparsity={"2": declared})
    assert rewritten(report) == ["0"]
    assert words in report.layers[1].reason


def test_groups_of_a_conv1d_run_along_its_inputs():
    model = tiny("gpt2")
    stored = model.transformer.h[0].mlp.c_fc.weight.detach().clone()
    assert ((stored != 0).view(-1, 4, 512).sum(1) == 2).all()
    before, report = forced(model, sparsity="2:4", example_inputs=(IDS,))
    assert len(rewritten(report)) == 8
    assert model.transformer.h[0].mlp.c_fc.weight.shape == stored.shape
    assert same_state(model.state_dict(), before.state_dict())
    assert error(model(IDS).logits, before(IDS).logits) < 1e-5


def test_tied_weights_stay_tied():
    model = tiny("llama", tie_word_embeddings=True)
    sonic.prune_(model.lm_head.weight, "2:4")
    _, report = forced(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "tied" in by_name(report)["lm_head"].reason


def test_a_tied_bias_and_a_slice_of_another_weight_stay_tied():
    model = mlp(128, 128, 128, 128, 128)
    model.table = nn.Embedding(300, 128)
    model[2].bias = model[0].bias
    model[4].weight = nn.Parameter(model.table.weight[100:228].detach())
    assert rewritten(forced(model)[1]) == ["6"]


def test_different_columns_of_one_matrix_are_not_tied():
    model, fused = mlp(128, 128, 128, 128), torch.randn(128, 384)
    for layer, columns in zip(model[::2], fused.split(128, 1), strict=True):
        layer.weight = nn.Parameter(columns.T)
    assert len(rewritten(forced(sonic.prune_(model, "2:4"))[1])) == 3


def test_a_layer_that_is_used_twice_is_rewritten_once():
    layer, x = mlp(128, 128)[0], torch.randn(4, 128)
    model = nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(128, 4))
    before, report = forced(model)
    assert (rewritten(report), report.layers[0].calls) == (["0"], 2)
    assert model[0] is model[2]
    assert error(model(x), before(x)) < 1e-5


def test_a_bare_layer_is_a_model():
    model, x = mlp(128, 256)[0], torch.randn(128)
    before, report = forced(model, example_inputs=x)
    assert rewritten(report) == [""]
    assert error(model(input=x), before(x)) < 1e-5
    assert same_state(model.state_dict(), before.state_dict())


def test_hooks_keep_working_and_can_still_be_removed():
    model, x, seen = mlp(128, 256, 128), torch.randn(4, 128), []
    plain = copy.deepcopy(model)
    handles = [
        model[0].register_forward_pre_hook(lambda _, args: (2 * args[0],)),
        model[2].register_forward_hook(lambda _, __, y: seen.append(y) or y + 1),
    ]
    assert len(rewritten(sonic.optimize(model, GPU, force=True, **ON_CPU))) == 2
    assert not seen
    assert error(model(x), plain(2 * x) + 1) < 1e-5
    for handle in handles:
        handle.remove()
    assert error(model(x), plain(x)) < 1e-5


def test_a_pruning_mask_is_applied_and_its_state_dict_keeps_the_original_values():
    def masked():
        model = mlp(128, 256, 128, sparsity="dense")
        prune.l1_unstructured(model[0], "weight", 0.8)
        prune.l1_unstructured(model[0], "bias", 0.5)
        return model

    model, before, x = masked(), masked(), torch.randn(4, 128)
    report = sonic.optimize(model, GPU, force=True, example_inputs=(x,), **ON_CPU)
    assert (rewritten(report), report.layers[0].pattern) == (["0"], "80%")
    expected = before(x)
    assert error(model(x), expected) < 1e-5
    assert same_state(model.state_dict(), before.state_dict())
    model.load_state_dict(before.state_dict())
    before.load_state_dict(model.state_dict())
    assert error(model(x), expected) < 1e-5
    assert before(x).equal(expected)


@pytest.mark.parametrize("training", [False, True])
def test_torchs_transformer_layers_keep_their_weights(training):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(128, 4, 256, dropout=0, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(block, 2), nn.Linear(128, 128)).train(training)
    x = torch.randn(2, 5, 128)
    before, report = forced(sonic.prune_(model, "2:4"), example_inputs=(x,))
    assert rewritten(report) == ["1"]
    assert "reads its weight" in by_name(report)["0.layers.0.self_attn.out_proj"].reason
    with torch.no_grad():
        assert error(model(x), before(x)) < 1e-5
    assert all(module.training == training for module in model[0].modules())


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = mlp(128, 128, 128)[::2]

    def forward(self, x, again=False):
        y = self.called(linear(x, self.read.weight, self.read.bias).to(self.called.weight.dtype))
        return linear(y, self.called.weight, self.called.bias) if again else y


def test_a_weight_that_a_parent_reads_stays_and_one_read_unforeseen_is_unpacked():
    model, x = Reader().eval(), torch.randn(4, 128)
    before, report = forced(model, example_inputs=(x,))
    assert rewritten(report) == ["called"]
    with pytest.warns(sonic.SonicWarning, match="unpacked each time"):
        assert error(model(x, again=True), before(x, again=True)) < 1e-5


@pytest.mark.filterwarnings("ignore:The weight of")
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: nn.init.zeros_(layer.bias),
        lambda layer: layer.state_dict()["weight"].mul_(2),
        lambda layer: layer.state_dict()["bias"][:3].zero_(),
        lambda layer: torch.from_dlpack(layer.state_dict()["bias"]).zero_(),
        lambda layer: setattr(layer.bias, "data", torch.zeros(128)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(128, 128))),
    ],
)
def test_a_write_to_a_packed_weight_is_refused_and_not_lost(write):
    forced(model := mlp(128, 128))
    with pytest.raises(sonic.SonicError, match="load_state_dict"):
        write(model[0])


@pytest.mark.parametrize("tied", [False, True])
def test_token_embeddings_can_be_resized_afterwards(tied):
    model = tiny("llama", tie_word_embeddings=tied)
    sonic.prune_(model.lm_head.weight, "2:4")
    before, report = forced(model)
    assert tied or "lm_head" in rewritten(report)
    for one in (model, before):
        torch.manual_seed(0)
        one.resize_token_embeddings(80, mean_resizing=False)
    assert error(model(IDS + 16).logits[..., :64], before(IDS + 16).logits[..., :64]) < 1e-5
    assert model(IDS).logits.shape[-1] == 80


def test_weights_outside_linear_layers_are_named_beside_the_time():
    _, report = forced(nn.Sequential(nn.Conv1d(4, 128, 3), *mlp(128, 128)))
    assert "Not priced: 0.weight" in str(report)


def test_a_value_of_a_state_dict_can_be_formatted():
    before, _ = forced(model := mlp(128, 128))
    assert f"{model.state_dict()['0.bias'][0]:.3f}" == f"{before[0].bias[0]:.3f}"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.odd, self.wide = nn.Linear(3, 5), nn.Linear(147, 64), nn.Linear(64, 64)
        self.own, self.normed = Doubling(64, 64), nn.Linear(64, 64)
        nn.utils.parametrizations.weight_norm(self.normed)
        self.eight_bits = nn.Linear(64, 64)
        self.eight_bits.weight = nn.Parameter(torch.ones(64, 64, dtype=torch.int8), False)
        self.wide.double()

    def forward(self, a, b):
        return self.small(a), self.normed(self.own(self.wide(self.odd(b).double()).float()))


def test_each_odd_layer_works_or_is_skipped_by_name():
    model, inputs = Mixed().eval(), (torch.randn(2, 3), torch.randn(2, 147))
    with pytest.warns(sonic.SonicWarning, match="3 layers were not pruned"):
        sonic.prune_(model, "2:4")
    before, report = forced(model, example_inputs=inputs)
    assert rewritten(report) == ["small", "odd", "wide"]
    skipped = {layer.name: layer.reason for layer in report.layers if layer.decision == "skipped"}
    assert skipped.keys() == {"own", "normed", "eight_bits"}
    assert "quantised" in skipped["eight_bits"]
    assert max(map(error, model(*inputs), before(*inputs))) < 1e-5


def test_a_model_without_linear_layers_gets_an_empty_report():
    _, report = forced(nn.Conv1d(2, 2, 1), example_inputs=(torch.randn(1, 2, 4),))
    assert (report.layers, report.plan.seconds, report.relative_error) == ((), 0, 0)
    assert "0 of 0 layers" in str(report)


def test_excluded_layers_can_be_rewritten_by_a_second_call():
    model = tiny("llama")
    before, first = forced(model, exclude="*.mlp")
    assert len(rewritten(first)) == 8
    assert all(".mlp." in name for name in rewritten(forced(model)[1]))
    assert error(model(IDS).logits, before(IDS).logits) < 1e-5


@pytest.mark.parametrize("interruption", [MemoryError, KeyboardInterrupt])
def test_a_failure_part_way_leaves_the_model_as_it_was(monkeypatch, interruption):
    model, x, install = mlp(128, 128, 128, 128), torch.randn(4, 128), optimize.install
    prune.identity(model[0], "weight")
    parameters, expected = dict(model.named_parameters()), model(x)

    def failing(linear, *others):
        if linear.name == "4":
            raise interruption
        install(linear, *others)

    monkeypatch.setattr(optimize, "install", failing)
    with pytest.raises(interruption):
        sonic.optimize(model, GPU, force=True, **ON_CPU)
    assert {type(layer) for layer in model[::2]} == {nn.Linear}
    assert all(tensor is parameters[name] for name, tensor in model.named_parameters())
    assert prune.is_pruned(model[0])
    assert model(x).equal(expected)


def test_a_rewrite_that_changes_the_output_is_undone(monkeypatch):
    model, x, multiply = mlp(128, 128, 128), torch.randn(4, 128), Product.__call__
    expected = model(x)
    monkeypatch.setattr(Product, "__call__", lambda *given: 1.001 * multiply(*given))
    with pytest.raises(sonic.SonicError, match="would change the output"):
        forced(model, example_inputs=(x,))
    assert model(x).equal(expected)


def test_runs_on_example_inputs_leave_no_mark():
    model = nn.Sequential(*mlp(128, 128), nn.BatchNorm1d(128), nn.Dropout(), *mlp(128, 8)).train()
    x = torch.randn(4, 128)
    state, model.log = torch.get_rng_state(), {"calls": [torch.zeros(())]}
    model.register_forward_hook(lambda module, _, y: y + 0 * module.log["calls"][0].add_(1))
    forced(model, example_inputs=(x,))
    assert (model[1].num_batches_tracked, model[2].training) == (0, True)
    assert model.log["calls"][0] == 0
    assert torch.get_rng_state().equal(state)


def test_the_dense_weights_are_freed():
    model = mlp(256, 256, 256)
    model[0].weight.data[:100] = 0
    weights = [weakref.ref(layer.weight) for layer in model[::2]]
    gc.disable()
    try:
        sonic.optimize(model, GPU, force=True, example_inputs=(torch.randn(2, 256),), **ON_CPU)
        assert [weight() for weight in weights] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exclude": ["fc"]}, 'exclude "fc" matches no linear layer'),
        ({"sparsity": "5:4"}, "N:M needs N from 1 to M"),
        ({"reserve": "30"}, "reserve"),
        ({"reserve": "81 GiB"}, "does not fit"),
        ({"shards": 2}, "2 shards need as many [CG]PUs"),
        ({"example_inputs": 3}, "Give a tuple"),
        ({"example_inputs": (torch.zeros(2, 5),)}, "fails on example_inputs before"),
        ({"checkpoint": "./no/such/folder"}, "no such file or folder"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(options, words):
    model = mlp(128, 128, 128)
    with pytest.raises(sonic.SonicError, match=words):
        forced(model, **options)
    assert type(model[0]) is nn.Linear


def test_pruning_a_model_leaves_its_head_and_embeddings():
    model = tiny("llama", "75%")
    zeros = {name: float((p == 0).float().mean()) for name, p in model.named_parameters()}
    assert all((share == 0.75) == ("_proj" in name) for name, share in zeros.items())
    assert zeros["lm_head.weight"] == 0


class Selecting(nn.Module):
    """Its first output has a length that any rounding changes, as a list of boxes has."""

    def __init__(self, is_faulty):
        super().__init__()
        self.mlp = mlp(128, 128, 128)
        self.is_faulty = is_faulty

    def forward(self, x):
        y = self.mlp(x)
        is_rewritten = not isinstance(self.mlp[0], nn.Linear)
        kept = y[y.view(torch.int32) % 2 == 0][int(is_rewritten) :]
        return (kept, y + is_rewritten) if self.is_faulty else kept


def test_an_output_with_no_bound_is_null_in_json_and_hides_no_fault_in_another():
    torch.manual_seed(0)
    options = {"force": True, "example_inputs": torch.randn(512, 128), "device": "cpu"}
    report = sonic.optimize(Selecting(is_faulty=False), **options)
    assert json.loads(report.to_json())["allowed_error"] is None
    with pytest.raises(sonic.SonicError, match="would change the output"):
        sonic.optimize(Selecting(is_faulty=True), **options)
