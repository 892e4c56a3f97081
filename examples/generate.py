"""Generates text with a pretrained model, stock and patched, and prints both speeds.

python examples/generate.py "Why is the sky blue?" --dtype bfloat16
"""

import argparse
import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ridgeline

ROUNDS = 3


def generate(model: Any, prompt: Any, limit: int) -> tuple[list[int], float]:
    """Returns the new tokens, chosen greedily, and their rate per second."""
    start = time.perf_counter()
    output = model.generate(**prompt, max_new_tokens=limit, do_sample=False)
    tokens = output[0, prompt["input_ids"].shape[1] :].tolist()  # waits for the GPU
    return tokens, len(tokens) / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description="Generate text with a stock and a patched model.")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=48, help="the most tokens to generate")
    options = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.to(options.device)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(options.device)
    print(ridgeline.patch(model))

    switches = {"stock": ridgeline.unpatch, "patched": ridgeline.patch}
    tokens: dict[str, list[int]] = {}
    rates: dict[str, list[float]] = {name: [] for name in switches}
    for _ in range(ROUNDS):  # in turns, so that a busy machine slows both
        for name, switch in switches.items():
            switch(model)
            generate(model, prompt, 2)  # warms up
            tokens[name], rate = generate(model, prompt, options.tokens)
            rates[name].append(rate)

    for name in switches:
        print(f"\n{name}: {statistics.median(rates[name]):.1f} tokens/s")
        print(tokenizer.decode(tokens[name], skip_special_tokens=True))
    same = tokens["stock"] == tokens["patched"]
    print(f"\nThe tokens {'are the same' if same else 'differ'}.")
    # In half precision one rounding can flip a close choice, and the texts part from there.
    return 0 if same or options.dtype != "float32" else 1


if __name__ == "__main__":
    sys.exit(main())
