"""`sonic.prune_` prunes a model's hidden layers, keeps its task heads, and names what it leaves."""

import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

import sonic
from tests.models.zoo import GPU, ON_CPU, tiny_config


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def linear():
    return nn.Linear(16, 16)


def stack():
    return nn.Sequential(linear(), nn.ReLU(), linear())


def attention_head():
    return named(**{name: nn.Linear(16, 4) for name in ("query", "key", "value")})


def whole_layers(model):
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear))
    return {name for name, layer in layers if (layer.weight == 0).float().mean() < 0.5}


def task_model(kind, task):
    config = tiny_config(kind)
    import transformers

    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


@pytest.mark.parametrize(
    ("kind", "task", "heads"),
    [
        ("llama", "SequenceClassification", {"score"}),
        ("llama", "CausalLM", {"lm_head"}),
        ("bert", "QuestionAnswering", {"qa_outputs"}),
        ("bert", "MaskedLM", {"cls.predictions.transform.dense", "cls.predictions.decoder"}),
        ("t5", "Seq2SeqLM", {"lm_head"}),
        (
            "t5",
            "SequenceClassification",
            {"classification_head.dense", "classification_head.out_proj"},
        ),
    ],
)
def test_a_task_models_head_stays_whole_when_pruned_and_when_planned(tmp_path, kind, task, heads):
    model = task_model(kind, task)
    with warnings.catch_warnings():
        warnings.simplefilter("error", sonic.SonicWarning)
        sonic.prune_(model, "2:4")
    assert whole_layers(model) == heads
    model.save_pretrained(tmp_path)
    plan = sonic.plan(sonic.Workload.from_model(tmp_path, sparsity="2:4"), GPU)
    assert {layer.name for layer in plan.layers if layer.pattern == "dense"} == heads


def test_a_layer_put_on_a_transformers_backbone_is_a_head_whatever_its_name():
    model = named(backbone=task_model("llama", "CausalLM").model, reward=nn.Linear(128, 1))
    assert whole_layers(sonic.prune_(model, "2:4")) == {"reward"}


def test_hidden_layers_beside_a_transformers_backbone_are_pruned():
    mlp = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
    topic = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 7))
    model = named(backbone=task_model("llama", "CausalLM").model, mlp=mlp, topic=topic)
    assert whole_layers(sonic.prune_(model, "2:4")) == {"topic.1"}


def test_pruning_after_optimizing_says_to_prune_first():
    model = sonic.prune_(nn.Sequential(nn.Linear(128, 128)), "2:4")
    sonic.optimize(model, GPU, force=True, **ON_CPU)
    for late in (model, model[0].weight):
        with pytest.raises(sonic.SonicError, match=r"prune_ before sonic\.optimize"):
            sonic.prune_(late, "90%")


class Declaring(nn.Sequential):
    def get_classifier(self):
        return self[1]


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        (nn.Sequential(linear(), nn.Linear(16, 1)), set()),
        (named(fc1=linear(), fc=linear()), set()),
        (named(classifier=stack()), set()),
        (nn.Sequential(*(named(a=linear(), head=linear()) for _ in range(2))), set()),
        (named(body=stack(), v_head=stack()), {"v_head.0", "v_head.2"}),
        (named(module=named(body=stack(), head=linear())), {"module.head"}),
        (named(embed=nn.Embedding(4, 16), body=stack(), fc=linear()), {"fc"}),
        (named(embed=nn.Conv2d(3, 16, 1), classifier=stack()), {"classifier.2"}),
        (Declaring(linear(), linear()), {"1"}),
        *(
            (named(body=stack(), **{name: nn.Linear(16, outputs)}), {name})
            for name, outputs in {"reward": 1, "value": 1, "cls": 16, "fc": 40, "worth": 1}.items()
        ),
        (named(body=stack(), policy=nn.Linear(16, 4), value=nn.Linear(16, 1)), {"policy", "value"}),
        (named(body=stack(), critic=named(a=linear(), b=nn.Linear(16, 2))), {"critic.b"}),
        (named(up=nn.Linear(16, 64), out=nn.Linear(64, 16)), set()),
        (named(gate=linear(), value=linear(), down=linear()), set()),
        (named(body=stack(), mix=attention_head()), set()),
        (named(body=stack(), heads=nn.ModuleList([attention_head()]), o=linear()), set()),
        (named(body=stack(), heads=nn.ModuleList([nn.Linear(16, 3)])), {"heads.0"}),
    ],
)
def test_heads_are_told_from_the_last_layers_of_plain_stacks(model, heads):
    assert whole_layers(sonic.prune_(model, "2:4")) == heads


def test_exclude_takes_names_modules_and_globs():
    model = named(first=stack(), second=stack(), third=stack())
    with pytest.raises(sonic.SonicError, match='"fourth" matches no'):
        sonic.prune_(model, "2:4", exclude="fourth")
    assert len(whole_layers(model)) == 6
    sonic.prune_(model, "2:4", exclude=("first", "s*.2"))
    assert whole_layers(model) == {"first.0", "first.2", "second.2"}
    with pytest.raises(sonic.SonicError, match="no layers"):
        sonic.prune_(torch.ones(4, 4), "2:4", exclude="first")


def test_stacked_experts_are_named_and_can_be_pruned_one_by_one():
    model = named(up=linear(), experts=nn.ParameterDict({"down": torch.randn(3, 16, 16)}))
    with pytest.warns(sonic.SonicWarning, match=r"experts\.down is in no linear layer") as caught:
        sonic.prune_(model, "2:4")
    assert caught[0].filename == __file__
    for matrix in model.experts.down:
        sonic.prune_(matrix, "2:4")
    assert (model.experts.down == 0).float().mean() == 0.5
    with warnings.catch_warnings():
        warnings.simplefilter("error", sonic.SonicWarning)
        sonic.prune_(model, "2:4", exclude="experts")


@pytest.mark.parametrize("head", ["fc", "classifier"])
def test_a_model_that_holds_its_own_attention_keeps_its_head(head):
    layers = {name: nn.Linear(64, 64) for name in "qkv"} | {head: nn.Linear(64, 8)}
    model = type("TextAttention", (nn.ModuleDict,), {})({"table": nn.Embedding(9, 64)} | layers)
    sonic.prune_(model, "2:4")
    assert [name for name in layers if model[name].weight.all()] == [head]


def test_a_model_and_a_tensor_that_were_made_in_inference_mode_are_pruned():
    with torch.inference_mode():
        model, weight = stack(), torch.randn(16, 16)
    for pruned in (sonic.prune_(model, "2:4")[0].weight, sonic.prune_(weight, "50%")):
        assert pruned.count_nonzero() == 128
