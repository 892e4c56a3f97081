"""Prints a pretrained model's perplexity with the weights of its linear layers in each MX format.

python examples/mx_perplexity.py --text book.txt --scale-rule even
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ridgeline

FORMATS = ("int8", "fp8_e4m3", "fp8_e5m2", "fp6_e2m3", "fp6_e3m2", "nvfp4", "fp4_e2m1", "fp4_e1m2")
WINDOW = 1024
TEXT = """\
The river rises in the hills to the north of the town and reaches the sea about forty miles later. For most of the year
it is shallow enough to cross on foot, but in spring, when the snow melts, it can rise by several feet in a single
night. The first bridge was built of wood and was carried away twice before the town could afford one of stone. That
bridge still stands, although heavy traffic now uses a newer road to the east.

A mill was built beside the bridge, and for two hundred years the farmers of the valley brought their grain there after
the harvest. The miller kept a share of the flour as payment. When the railway arrived, it became cheaper to send the
grain to the city, and the mill closed within ten years. The building was used as a warehouse, then as a school, and
today it holds the public library. Visitors can still see the wheel through a glass panel in the floor.

Each autumn, salmon return from the ocean and swim upstream to lay their eggs in the gravel where they were born. Their
numbers fell sharply when a dam blocked the way, and they recovered only after a series of small pools was built around
it. Volunteers now count the fish every morning and send the results to the university, where scientists compare them
with the temperature of the water and the amount of rain that fell during the summer.
"""


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    windows = [window[None] for window in tokens.split(WINDOW) if len(window) > 1]
    total = sum(float(model(window, labels=window).loss) * (window.numel() - 1) for window in windows)
    return math.exp(total / sum(window.numel() - 1 for window in windows))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Measure perplexity with weights in each MX format.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, in place of the short built-in text")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale-rule", default="floor", choices=["floor", "rceil", "ceil", "even"])
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8") if options.text else TEXT.replace("\n", " ")
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt")["input_ids"][0].to(options.device)
    if len(tokens) < 2:
        parser.error("the text needs at least two tokens")
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    model.to(options.device)
    # The output layer often shares its weight with the embedding, and stays as it is.
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not model.get_output_embeddings()]
    originals = [layer.weight.clone() for layer in layers]

    print(f"{len(tokens)} tokens, {len(layers)} layers\n{'float32':10}{perplexity(model, tokens):8.2f}")
    for format in FORMATS:
        rule = "floor" if format == "nvfp4" else options.scale_rule
        for layer, weight in zip(layers, originals, strict=True):
            layer.weight.copy_(ridgeline.mx_fake_quantize(weight, format, scale_rule=rule))
        print(f"{format:10}{perplexity(model, tokens):8.2f}", flush=True)


if __name__ == "__main__":
    main()
