"""The Python blocks of each page of the manual, run in order as one program on the CPU."""

import re
from pathlib import Path

import jax
import pytest

from tests.support.processes import assert_succeed, python

ROOT = Path(__file__).parents[1]


def program(page):
    """The page with all but its Python blanked, so that a traceback gives the page's lines."""
    parts = re.split(r"(?<=```python\n)(.*?)(?=```)", page.read_text("utf-8"), flags=re.DOTALL)
    return "".join(x if index % 2 else "\n" * x.count("\n") for index, x in enumerate(parts))


PAGES = [x for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if program(x).strip()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_runs(page, tmp_path, monkeypatch):
    source = program(page)
    if "nnx" in source:  # It can lag behind the newest JAX. CI runs the oldest too.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    if "jax_num_cpu_devices" in source:  # That can be set only before JAX starts.
        assert_succeed(python("-c", source))
        return
    monkeypatch.chdir(tmp_path)
    with jax.default_device("cpu"):
        exec(compile(source, page, "exec"), {"__name__": "__main__"})
