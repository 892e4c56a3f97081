"""`ridgeline.patch` on tiny Transformers models with random weights."""

import copy
import functools
import pickle
from collections import Counter

import pytest
import torch
from torch import nn

import ridgeline
from ridgeline.patching.families import FAMILIES

transformers = pytest.importorskip("transformers")

LAYERS = 2
NORMS_PER_LAYER = {"llama": 2, "mistral": 2, "qwen2": 2, "qwen3": 4, "gemma2": 4, "gemma3": 6, "phi3": 2}
TOKENS = torch.arange(18).view(2, 9) * 5 % 61


def tiny(family="llama", **options):
    config = transformers.AutoConfig.for_model(
        "gemma3_text" if family == "gemma3" else family,
        vocab_size=64,
        hidden_size=32,
        intermediate_size=56,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        **options,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)  # at their initial values, a norm's weights and the GELU's form hardly show
    return model


def patched(model):
    model = copy.deepcopy(model)
    ridgeline.patch(model)
    return model


def logits(model):
    return model(TOKENS.to(model.device)).logits


def step(model):
    tokens = TOKENS.to(model.device)
    output = model(tokens, labels=tokens)
    return [
        output.logits,
        output.loss,
        *torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad]),
    ]


def error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()


def assert_same_step(model, stock):
    for result, expected in zip(step(model), step(stock), strict=True):
        assert error(result, expected) < 2e-5


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each operator."""
    counts = Counter()

    def counted(operator, *args, **kwargs):
        counts[operator.__name__] += 1
        return operator(*args, **kwargs)

    for name in "rms_norm", "swiglu", "geglu":
        monkeypatch.setattr(ridgeline, name, functools.partial(counted, getattr(ridgeline, name)))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients_match_the_stock_model(family, device, calls):
    stock = tiny(family).to(device)
    model = copy.deepcopy(stock)
    report = ridgeline.patch(model)
    assert_same_step(model, stock)
    assert calls == {
        "rms_norm": NORMS_PER_LAYER[family] * LAYERS + 1,
        "geglu" if "gemma" in family else "swiglu": LAYERS,
    }
    assert len(report.replaced) == calls.total()


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
@pytest.mark.parametrize("mode", ["bfloat16", "autocast"])
def test_half_precision_is_as_close_to_float32_as_stock(family, mode, device):
    stock = tiny(family).to(device, torch.bfloat16).float()
    expected = logits(stock)
    if mode == "bfloat16":
        stock.bfloat16()
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=mode == "autocast"):
        ours, theirs = logits(patched(stock)), logits(stock)
    assert ours.dtype == theirs.dtype
    assert error(ours, expected) < 2 * error(theirs, expected)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_float32_norm_of_bfloat16_input_keeps_the_stock_dtype(family):
    stock, x = tiny(family).model.norm, torch.randn(3, 32, dtype=torch.bfloat16)
    assert patched(stock)(x).dtype == stock(x).dtype
    assert error(patched(stock)(x), stock(x)) < 2**-8


@pytest.mark.parametrize("activation", ["swish", "gelu", "gelu_new", "gelu_pytorch_tanh"])
def test_the_models_own_activation_is_used(activation, calls):
    stock = tiny(hidden_act=activation)
    assert_same_step(patched(stock), stock)
    assert calls["swiglu" if activation == "swish" else "geglu"] == LAYERS


def test_only_that_instance_changes_and_unpatch_undoes_it(calls):
    earlier, model = tiny(), tiny()
    report = ridgeline.patch(model)
    assert ridgeline.patch(model) == report
    expected = logits(earlier)
    assert torch.equal(logits(tiny()), expected)
    assert ridgeline.unpatch(model).replaced.keys() == report.replaced.keys()
    assert torch.equal(logits(model), expected)
    assert list(map(type, model.modules())) == list(map(type, earlier.modules()))
    assert not calls
    assert not ridgeline.unpatch(model).replaced


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate, calls):
    model = patched(tiny())
    twin, expected = duplicate(model), logits(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    ridgeline.unpatch(model)
    calls.clear()
    assert torch.equal(logits(twin), expected)
    assert calls["swiglu"] == LAYERS


def test_parameters_stay_and_a_saved_model_loads_as_stock(tmp_path):
    model = tiny()
    parameters, expected = dict(model.named_parameters()), logits(model)
    ridgeline.patch(model)
    assert all(parameters.pop(name) is parameter for name, parameter in model.named_parameters())
    assert not parameters
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(("family", "activation"), [("llama", "act_fn"), ("phi3", "activation_fn")])
def test_hooks_run_whether_added_before_or_after(family, activation):
    stock, model = tiny(family), tiny(family)
    for each in stock, model:
        each.model.norm.register_forward_hook(lambda module, inputs, output: output * 2)
    ridgeline.patch(model)
    for each in stock, model:
        mlp = each.model.layers[0].mlp
        getattr(mlp, activation).register_forward_hook(lambda module, inputs, output: output + 1)
        mlp.down_proj.register_forward_pre_hook(lambda module, inputs: -inputs[0])
    assert_same_step(model, stock)


class Adapter(nn.Module):
    """As in LoRA: it wraps a projection, and its `weight` is the frozen one."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.update = nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))

    def forward(self, x):
        return self.base(x) + self.update(x)


def test_adapters_train_under_checkpointing(calls):
    stock = tiny().requires_grad_(False)
    for layer in stock.model.layers:
        for name in "gate_proj", "up_proj", "down_proj":
            setattr(layer.mlp, name, Adapter(getattr(layer.mlp, name)))
    model = patched(stock)
    model.gradient_checkpointing_enable()
    assert_same_step(model, stock)
    assert calls["swiglu"] == 2 * LAYERS


def test_what_is_not_known_is_left_alone_and_named(calls):
    model = tiny(hidden_act="relu")
    first = model.model.layers[0]
    first.input_layernorm = type("LlamaRMSNorm", (type(model.model.norm),), {})(32)
    model.model.norm.forward = torch.tanh
    report = ridgeline.patch(model)
    reasons = {name: entry.detail for name, entry in report.skipped.items()}
    assert reasons["model.layers.0.input_layernorm"] == "no replacement for this class"
    assert reasons["model.layers.0.self_attn"] == "no replacement for this class"
    assert reasons["model.norm"] == "another library has replaced its forward"
    assert "2 x LlamaMLP: no fused form of its activation, ReLU" in str(report)
    logits(model)
    assert calls == {"rms_norm": 3}


def test_unpatch_leaves_what_another_library_has_wrapped_since():
    norm = patched(tiny().model.norm)
    torch.nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh())
    assert list(ridgeline.unpatch(norm).skipped) == [""]
    torch.nn.utils.parametrize.remove_parametrizations(norm, "weight")
    assert list(ridgeline.unpatch(norm).replaced) == [""]


def test_a_patched_model_compiles_to_one_graph():
    model = patched(tiny())
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(TOKENS, use_cache=False).logits, logits(model))


def test_only_a_module_can_be_patched():
    with pytest.raises(TypeError, match=r"patch: model must be a torch\.nn\.Module, not str"):
        ridgeline.patch("a model's name")
