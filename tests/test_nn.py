"""ridgeline.nn against the modules that it replaces."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ridgeline


def randomized(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.uniform_(0.5, 1.5)
    return module


def results(module, x, *rest):
    output = module(x, *rest)
    upstream = torch.linspace(1, 2, output.numel(), device=x.device).view(output.shape)
    return output, torch.autograd.grad(output, [x, *module.parameters()], upstream)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("RMSNorm", (10,), {}),
        ("RMSNorm", ((6, 10), 0.5), {}),
        ("RMSNorm", (10,), {"elementwise_affine": False}),
        ("LayerNorm", ((6, 10), 0.5), {}),
        ("LayerNorm", (10,), {"bias": False}),
        ("LayerNorm", (10,), {"elementwise_affine": False}),
        ("GroupNorm", (2, 6, 0.5), {}),
        ("GroupNorm", (3, 6), {"affine": False}),
    ],
)
def test_norms_load_pytorchs_state_and_match_it(device, name, arguments, options):
    stock = randomized(getattr(torch.nn, name)(*arguments, **options, device=device))
    ours = getattr(ridgeline.nn, name)(*arguments, **options, device=device)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(4, 6, 10, device=device, requires_grad=True)
    assert_close(results(ours, x), results(stock, x), rtol=1e-5, atol=1e-5)


def test_an_offset_weight_starts_at_a_scale_of_one(device):
    norm = ridgeline.nn.RMSNorm(10, weight_offset=1.0, device=device)
    x = torch.randn(4, 10, device=device)
    assert not norm.weight.any()
    assert_close(norm(x), F.rms_norm(x, (10,)))


def test_group_norm_fuses_silu(device):
    x = torch.randn(4, 6, 10, device=device)
    assert_close(ridgeline.nn.GroupNorm(2, 6, activation="silu", device=device)(x), F.silu(F.group_norm(x, 2)))
    with pytest.raises(ValueError, match="relu"):
        ridgeline.nn.GroupNorm(2, 6, activation="relu")


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_loss_matches_pytorchs(device, reduction):
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": 0.1}
    stock = randomized(torch.nn.CrossEntropyLoss(torch.empty(7, device=device), **options))
    ours = ridgeline.nn.CrossEntropyLoss(torch.empty(7, device=device), **options, softcap=2.0)
    ours.load_state_dict(stock.state_dict())
    stock.register_forward_pre_hook(lambda _, inputs: (2 * torch.tanh(inputs[0] / 2), inputs[1]))
    x, labels = torch.randn(5, 7, device=device, requires_grad=True), torch.arange(5, device=device)
    assert_close(results(ours, x, labels), results(stock, x, labels))


def test_swiglu_is_llamas_mlp(device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(hidden_size=8, intermediate_size=20, num_attention_heads=1, mlp_bias=True)
    stock = transformers.models.llama.modeling_llama.LlamaMLP(config).to(device)
    ours = ridgeline.nn.SwiGLU(8, 20, bias=True, device=device)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(3, 8, device=device, requires_grad=True)
    assert_close(results(ours, x), results(stock, x))
