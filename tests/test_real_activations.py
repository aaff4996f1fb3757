"""A trained model's packed QKV on real text, whose outliers and sharp rows random data lacks."""

import pathlib
import pydoc_data.topics
import tempfile

import numpy as np
import pytest

from tests.support import oracle
from tests.support.backends import HOPPER, INTERPRETER, XLA, case, each_case
from tests.support.calls import random_call

MODEL = "distilbert/distilgpt2"
LAYER, TOKENS, HEADS, DIM = 2, 577, 12, 64
CACHE = pathlib.Path(__file__).parents[1] / ".cache" / f"distilgpt2_layer_{LAYER}_qkv.npy"


def compute_qkv():
    """Runs the model's first layers on a chapter of Python's manual. Returns `[S,3,H,D]`."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = tokenizer.encode(" ".join(pydoc_data.topics.topics["objects"].split())).ids[:TOKENS]

    def affine(name, x, multiply=np.matmul):
        prefix = f"transformer.h.{name}"
        return multiply(x, weights[f"{prefix}.weight"]) + weights[f"{prefix}.bias"]

    def normalise(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return affine(name, x, np.multiply)

    def project(layer, x):
        qkv = affine(f"{layer}.attn.c_attn", normalise(f"{layer}.ln_1", x))
        return qkv.reshape(TOKENS, 3, HEADS, DIM)

    x = weights["transformer.wte.weight"][tokens] + weights["transformer.wpe.weight"][:TOKENS]
    for layer in range(LAYER):
        query, key, value = np.unstack(project(layer, x)[None], axis=2)
        attended = oracle.attention(query, key, value, value, None, {"is_causal": True})
        x = x + affine(f"{layer}.attn.c_proj", attended.arrays["output"].reshape(x.shape))
        hidden = affine(f"{layer}.mlp.c_fc", normalise(f"{layer}.ln_2", x))
        gate = (1 + np.tanh(np.sqrt(2 / np.pi) * (hidden + 0.044715 * hidden**3))) / 2
        x = x + affine(f"{layer}.mlp.c_proj", hidden * gate)
    return project(LAYER, x).astype(np.float32)


@pytest.fixture(scope="module")
def qkv():
    """Kept on disk, so that the model is fetched once and a machine offline can use a copy."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        (CACHE.parent / ".gitignore").write_text("*\n")
        activations = compute_qkv()
        with tempfile.NamedTemporaryFile(dir=CACHE.parent, delete=False) as file:
            np.save(file, activations)
        pathlib.Path(file.name).replace(CACHE)  # Parallel workers never see half a file.
    return np.load(CACHE)


@each_case(
    {
        "bfloat16": case(HOPPER, queries=TOKENS, heads=HEADS),
        "float16": case(HOPPER, queries=TOKENS, heads=HEADS, dtype="float16"),
        "float32": case(HOPPER, queries=TOKENS, heads=HEADS, dtype="float32"),
        "sharpest_heads": case(XLA, INTERPRETER, queries=197, heads=2),
    }
)
def test_real_activations(backend, arguments, qkv):
    call = random_call(batch=1, storage="packed", is_causal=True, **arguments)
    by_size = np.argsort(-abs(qkv[:, 0] * qkv[:, 1]).max((0, 2)))
    chosen = qkv[: arguments["queries"], :, by_size[: arguments["heads"]]]
    scores = np.einsum("qhd,khd->hqk", chosen[:, 0], chosen[:, 1], optimize=True) / np.sqrt(DIM)
    assert abs(scores).max() > 30, "unit-normal data reaches about 5"
    call.query[0], call.key[0], call.value[0] = np.unstack(chosen, axis=1)
    backend.check(call)
