"""Generates text with a pretrained Llama-style chat model, on the paged cache.

Needs flax, huggingface-hub, safetensors and tokenizers. The first run downloads 270 MB.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import rlx_jax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def rotary(query, key, positions, *, base):
    half = query.shape[-1] // 2
    angles = positions[..., None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(array):
        first, second = jnp.split(array, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    return rotate(query), rotate(key)


class Layer(nnx.Module):
    def __init__(self, config, hook, rngs):
        width, hidden = config.hidden_size, config.intermediate_size
        norm = partial(nnx.RMSNorm, width, epsilon=config.rms_norm_eps, rngs=rngs)
        linear = partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.attention = rlx_jax.flax.MultiHeadAttention(
            config.num_attention_heads,
            width,
            num_kv_heads=config.num_key_value_heads,
            use_bias=False,
            decode=True,
            hook=hook,
            rngs=rngs,
        )
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, states, lengths):
        states += self.attention(self.attention_norm(states), query_seq_lengths=lengths)
        normed = self.mlp_norm(states)
        return states + self.down(nnx.silu(self.gate(normed)) * self.up(normed))


class Llama(nnx.Module):
    def __init__(self, config, rngs):
        hook = partial(rotary, base=config.rope_theta)
        self.embed = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List(Layer(config, hook, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    @nnx.jit(donate_argnums=0)
    def __call__(self, tokens, lengths):
        """Adds the first `lengths[b]` tokens of each row, and returns the logits after them."""
        states = self.embed(tokens)
        for layer in self.layers:
            states = layer(states, lengths)
        return self.embed.attend(self.norm(states[jnp.arange(len(tokens)), lengths - 1]))


def load(layers=None):
    """The model in float32, or only its first layers, and the token that ends an answer."""
    config = SimpleNamespace(**json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text()))
    config.num_hidden_layers = layers or config.num_hidden_layers
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))

    def fill(parameter, name, order=np.transpose):
        array = order(weights[f"model.{name}.weight"]).astype(np.float32)
        parameter.set_value(jnp.asarray(array.reshape(parameter.shape)))

    fill(model.embed.embedding, "embed_tokens", order=np.asarray)
    fill(model.norm.scale, "norm")
    for index, layer in enumerate(model.layers):
        fill(layer.attention_norm.scale, f"layers.{index}.input_layernorm")
        fill(layer.mlp_norm.scale, f"layers.{index}.post_attention_layernorm")
        for name in ("query", "key", "value", "out"):
            fill(getattr(layer.attention, name).kernel, f"layers.{index}.self_attn.{name[0]}_proj")
        for name in ("gate", "up", "down"):
            fill(getattr(layer, name).kernel, f"layers.{index}.mlp.{name}_proj")
    return model, config.eos_token_id


def greedy_logits(model, prompts, steps) -> Iterator[jax.Array]:
    """Prefills prompts of any lengths, then decodes. Yields each step's `[B,vocabulary]`."""
    lengths = np.array([len(prompt) for prompt in prompts])
    tokens = np.array([np.pad(prompt, (0, lengths.max() - len(prompt))) for prompt in prompts])
    for layer in model.layers:
        shape = (len(prompts), int(lengths.max()) + steps, layer.attention.in_features)
        layer.attention.init_cache(shape, page_size=16)
    for _ in range(steps):
        yield (logits := model(tokens, lengths))
        tokens, lengths = logits.argmax(-1, keepdims=True), np.ones_like(lengths)


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    questions = ["What is the capital of France?", "In one sentence, why is the sky blue?"]
    parser.add_argument("questions", nargs="*", default=questions)
    parser.add_argument("--tokens", type=int, default=40, help="the longest answer; default: 40")
    parser.add_argument("--layers", type=int, help="run only the first layers, as a quick check")
    arguments = parser.parse_args(command_line)

    model, end = load(arguments.layers)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompts = [tokenizer.encode(CHAT.format(question)).ids for question in arguments.questions]
    steps = [logits.argmax(-1) for logits in greedy_logits(model, prompts, arguments.tokens)]
    for question, answer in zip(arguments.questions, np.transpose(steps).tolist(), strict=True):
        print(f"> {question}\n{tokenizer.decode(answer[: [*answer, end].index(end)])}")


if __name__ == "__main__":
    main()
