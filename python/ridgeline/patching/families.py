"""The model families that `patch` knows. Classes are named rather than imported, so Transformers stays optional."""

from collections.abc import Mapping

from ridgeline.patching.replacements import GATED_MLP, GEMMA_NORM, LLAMA_NORM, PACKED_MLP, Replacement

# A family is a package in transformers.models; its entries are classes of its modeling file.
FAMILIES: Mapping[str, Mapping[str, Replacement]] = {
    "llama": {"LlamaRMSNorm": LLAMA_NORM, "LlamaMLP": GATED_MLP},
    "mistral": {"MistralRMSNorm": LLAMA_NORM, "MistralMLP": GATED_MLP},
    "qwen2": {"Qwen2RMSNorm": LLAMA_NORM, "Qwen2MLP": GATED_MLP},
    "qwen3": {"Qwen3RMSNorm": LLAMA_NORM, "Qwen3MLP": GATED_MLP},
    "gemma2": {"Gemma2RMSNorm": GEMMA_NORM, "Gemma2MLP": GATED_MLP},
    "gemma3": {"Gemma3RMSNorm": GEMMA_NORM, "Gemma3MLP": GATED_MLP},
    "phi3": {"Phi3RMSNorm": LLAMA_NORM, "Phi3MLP": PACKED_MLP},
}

# Only these exact classes match: a subclass or a namesake may compute something else.
REPLACEMENTS: Mapping[str, Replacement] = {
    f"transformers.models.{family}.modeling_{family}.{name}": replacement
    for family, classes in FAMILIES.items()
    for name, replacement in classes.items()
}
