"""The examples at small size, and the module benchmark's training step."""

import importlib

import jax
import numpy as np
import pytest

pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind new versions of JAX.
generate, train_encoder, modules = map(
    importlib.import_module, ("examples.generate", "examples.train_encoder", "benchmarks.modules")
)

# The example's two default questions, of different lengths, in the chat format.
PROMPTS = [
    [1, 4093, 198, *question, 47, 2, 198, 1, 520, 9531, 198]
    for question in (
        [1780, 314, 260, 3575, 282, 4649],
        [788, 582, 6330, 28, 1701, 314, 260, 6376, 4461],
    )
]
# From transformers 5.27.1 in float32 with two layers: three tokens' logits at three greedy steps.
TOKENS = [100, 1000, 10000]
LOGITS = [
    [[-1.8434, -4.1497, -16.8833], [1.7452, -4.7475, -16.0258], [-0.6255, -3.5463, -18.045]],
    [[-1.7936, -3.9535, -16.7401], [1.953, -4.5181, -15.6781], [-0.6494, -3.4522, -17.8762]],
]


def test_generation_gives_the_recorded_logits_of_transformers(monkeypatch, capsys):
    steps, greedy_logits = [], generate.greedy_logits

    def recorded(model, prompts, count):
        assert prompts == PROMPTS
        steps.extend(greedy_logits(model, prompts, count))
        return steps

    monkeypatch.setattr(generate, "greedy_logits", recorded)
    with jax.default_matmul_precision("highest"):
        generate.main(["--layers=2", "--tokens=3"])
    np.testing.assert_allclose(np.stack(steps, 1)[..., TOKENS], LOGITS, atol=5e-4)
    assert capsys.readouterr().out.startswith("> What is the capital of France?\n")


def test_the_whole_model_matches_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype="float32")
    with jax.default_matmul_precision("highest"):
        ours = np.stack(list(generate.greedy_logits(generate.load()[0], PROMPTS, 20)), 1)
    for prompt, logits in zip(PROMPTS, ours, strict=True):
        tokens = torch.tensor([[*prompt, *logits.argmax(-1)[:-1]]])
        expected = model(tokens).logits[0, len(prompt) - 1 :].detach().numpy()
        np.testing.assert_allclose(logits, expected, atol=5e-4)


def test_the_encoder_learns_and_its_loss_follows_flax(capsys):
    with jax.default_matmul_precision("highest"):
        train_encoder.main(["--layers=1", "--batch=8", "--steps=14"])
    _, stock, ours = np.loadtxt(capsys.readouterr().out.splitlines()[1:]).T
    np.testing.assert_allclose(ours, stock, atol=1e-3)
    assert ours[-3:].mean() < ours[:3].mean() / 3


@pytest.mark.parametrize("name", ["llama3-8b", "eeg-dino"])
def test_the_benchmark_gives_all_contenders_the_same_step(name):
    def signature(contender):
        step, shapes = modules.training_step(modules.MODELS[name], contender)
        return shapes, jax.eval_shape(step, *shapes)

    stock, *ours = map(signature, modules.CONTENDERS)
    assert ours == [stock, stock]


def test_the_benchmark_keeps_the_rest_of_a_row_when_one_case_fails():
    stock, ours = (modules.Measurement("cpu", seconds, np.ones(2)) for seconds in (3.0, 2.0))
    row = modules.compare({"Flax": stock, "attention_fn": None, "module": ours})
    assert (row["attention_fn speed-up"], row["module speed-up"]) == (None, 1.5)
