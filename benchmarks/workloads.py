"""What is timed: a workload's fields, the keys its queries see, and the file that lists them."""

import difflib
import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from pydantic import Field, StrictBool

CONFIGS = Path(__file__).parent.parent / "configs"

type Pass = Literal["forward", "train"]
type Size = Annotated[int, Field(strict=True, gt=0)]


class ConfigError(ValueError):
    """A workload file that cannot be used. The message names the file and the field."""


class Workload(pydantic.BaseModel, frozen=True, extra="forbid"):
    """One attention call. configs/accelerator.toml describes the fields."""

    batch: Size
    q_len: Size
    heads: Size
    head_dim: Size
    kv_len: Size = Field(default_factory=lambda fields: fields.get("q_len"))
    kv_heads: Size = Field(default_factory=lambda fields: fields.get("heads"))
    v_dim: Size = Field(default_factory=lambda fields: fields.get("head_dim"))
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    causal: StrictBool = False
    packed: StrictBool = False
    bias: StrictBool = False
    decode: StrictBool = False
    dense_mask: StrictBool = False
    reproducible: StrictBool = False
    interface: Literal["function", "ragged", "cache", "onnx", "flax"] = "function"
    page_size: Size | None = None
    window: Size | None = None
    softcap: Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)] | None = None
    lengths: tuple[Size, Size] | None = None
    documents: tuple[Size, ...] | None = None

    @pydantic.model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        square = self.kv_len == self.q_len
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.packed and not (square and (self.kv_heads, self.v_dim) == self.query_shape[2:]):
            raise ValueError("packed needs kv_len = q_len, kv_heads = heads and v_dim = head_dim")
        if self.lengths and not self.lengths[0] <= self.lengths[1] <= self.kv_len:
            raise ValueError(f"lengths must be [low, high] with low <= high <= {self.kv_len}")
        if self.documents is not None:
            if not square or self.lengths or self.decode:
                raise ValueError("documents needs kv_len = q_len, and neither lengths nor decode")
            if (total := sum(self.documents)) != self.q_len:
                raise ValueError(f"documents must add up to q_len ({self.q_len}), not {total}")
        if self.dense_mask and self.lengths:
            raise ValueError("dense_mask is one mask for the whole batch, so it takes no lengths")
        if self.decode and self.key_lengths().min() < self.q_len:
            raise ValueError(f"decode needs kv_len and lengths of at least q_len ({self.q_len})")
        return self

    @pydantic.model_validator(mode="after")
    def _check_interface(self) -> Self:
        needs = {"ragged": "documents", "cache": "decode"}.get(self.interface)
        if needs and not getattr(self, needs):
            raise ValueError(f"the {self.interface} interface needs {needs}")
        untaken = {
            "ragged": ("packed", "bias", "dense_mask"),
            "cache": ("packed", "dense_mask"),
            "onnx": ("packed", "documents", "dense_mask", "reproducible"),
            "flax": ("packed", "decode"),
        }.get(self.interface, ())
        if used := [name for name in untaken if getattr(self, name)]:
            raise ValueError(f"the {self.interface} interface takes no {' or '.join(used)}")
        if self.page_size and (self.interface != "cache" or self.kv_len % self.page_size):
            raise ValueError('page_size needs interface = "cache", and must divide kv_len')
        return self

    @property
    def passes(self) -> tuple[Pass, ...]:
        return ("forward",) if self.decode or self.interface == "onnx" else ("forward", "train")

    @property
    def interface_name(self) -> str:
        return "packed" if self.packed else "paged cache" if self.page_size else self.interface

    @property
    def is_shifted(self) -> bool:
        """Whether the queries' place at the end of the cache changes what they see."""
        return self.decode and (self.q_len > 1 or self.window is not None)

    @property
    def query_shape(self) -> tuple[int, ...]:
        return (self.batch, self.q_len, self.heads, self.head_dim)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.q_len, self.heads, self.v_dim)

    def as_peers_see_it(self) -> Self:
        """Without the fields that change only how rlx_jax is called."""
        names = ("dense_mask", "reproducible", "interface", "page_size")
        return self.model_copy(update={name: Workload.model_fields[name].default for name in names})

    def operand_shapes(self) -> dict[str, tuple[int, ...]]:
        """The arrays that a train pass differentiates."""
        shapes = {"bias": (1, self.heads, self.q_len, self.kv_len)} if self.bias else {}
        if self.packed:
            return {"qkv": (self.batch, self.q_len, 3, self.heads, self.head_dim), **shapes}
        return {
            "query": self.query_shape,
            "key": (self.batch, self.kv_len, self.kv_heads, self.head_dim),
            "value": (self.batch, self.kv_len, self.kv_heads, self.v_dim),
            **shapes,
        }

    def key_lengths(self) -> np.ndarray:
        low, high = self.lengths or (self.kv_len, self.kv_len)
        return np.linspace(high, low, self.batch)[::-1].astype(np.int32)

    def query_lengths(self) -> np.ndarray:
        if self.lengths and not self.decode:
            return np.minimum(self.key_lengths(), self.q_len)
        return np.full(self.batch, self.q_len, np.int32)

    def segment_ids(self) -> np.ndarray:
        documents = self.documents or (self.q_len,)
        return np.repeat(np.arange(len(documents)), documents)

    def key_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Two [B, Sq] arrays: a query sees the keys with `start <= index < end`."""
        index = np.arange(self.q_len)
        end = self.key_lengths()[:, None] + np.zeros_like(index)
        start = np.zeros_like(end)
        position = index + (end - self.q_len if self.decode else 0)
        if self.causal or self.decode or self.window:
            end = np.minimum(end, position + 1)
        if self.window:
            start = np.maximum(start, position + 1 - self.window)
        if self.documents:
            document_end = np.cumsum(self.documents)
            start = np.maximum(start, np.repeat(document_end - self.documents, self.documents))
            end = np.minimum(end, np.repeat(document_end, self.documents))
        end = np.where(index < self.query_lengths()[:, None], end, start)
        return start.astype(np.int32), end.astype(np.int32)

    def flops(self, pass_name: Pass) -> float:
        """Matmul operations on visible query-key pairs: two forward, and five more backward."""
        start, end = self.key_bounds()
        pairs = self.heads * int((end - start).sum(dtype=np.int64))
        columns = self.head_dim + self.v_dim
        if pass_name == "train":
            columns += 3 * self.head_dim + 2 * self.v_dim
        return 2.0 * pairs * columns

    def bytes_moved(self, pass_name: Pass) -> float:
        """The least traffic: unpadded inputs and the output once; thrice that for training."""
        elements = int(self.query_lengths().sum()) * self.heads * self.head_dim
        elements += int(self.key_lengths().sum()) * self.kv_heads * (self.head_dim + self.v_dim)
        elements += math.prod(self.output_shape)
        elements += self.bias * self.heads * self.q_len * self.kv_len
        return elements * jnp.dtype(self.dtype).itemsize * (3.0 if pass_name == "train" else 1.0)


_FILE = pydantic.TypeAdapter(dict[str, dict[str, Workload]])


def load_workloads(path: Path = CONFIGS / "accelerator.toml") -> dict[str, dict[str, Workload]]:
    """Reads a TOML file into `{group: {name: workload}}`."""
    groups = read_config(path, _FILE)
    if not any(groups.values()):
        raise ConfigError(f"{path}: no workloads; see configs/cpu.toml for an example")
    return groups


def read_config(path: Path, schema: pydantic.TypeAdapter) -> Any:
    try:
        return schema.validate_python(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except pydantic.ValidationError as error:
        problems = [
            f"{path}: {_describe(problem['loc'], problem['type'], problem['msg'])}"
            for problem in error.errors()
            if problem["type"] != "default_factory_not_called"
        ]
        raise ConfigError("\n".join(problems)) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: save the file as UTF-8 ({error})") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _describe(location: tuple, kind: str, message: str) -> str:
    if kind == "extra_forbidden":
        known = list(Workload.model_fields)
        likely = difflib.get_close_matches(location[-1], known, n=1)
        hint = f"did you mean {likely[0]}?" if likely else f"the fields are {', '.join(known)}"
        message = f"unknown field; {hint}"
    elif kind in ("dict_type", "model_type"):
        message = "expected a [group] table with entries like `name = { batch = 1, ... }`"
    return f"{'.'.join(map(str, location))}: {message.removeprefix('Value error, ')}"
