"""vLLM decides on the rig as on a GPU, but for the differences in docs/internals/rig.md."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from rig import decisions
from rig.gpus import GPUS

pytestmark = pytest.mark.engine

PAGE = Path(__file__).parents[2] / "docs" / "internals" / "rig.md"


@dataclass
class Row:
    """The quoted words of a row. Where a cell has none, anything fits."""

    patterns: list[str]
    gpus: list[str]
    kinds: list[str]
    cuda: list[str]
    rig: list[str]

    def applies_to(self, gpu, kind):
        return gpu in (self.gpus or [gpu]) and kind in (self.kinds or [kind])

    def matches(self, name, cuda, rig):
        """The patterns that list this difference."""
        fits = cuda in (self.cuda or [cuda]) and rig in (self.rig or [rig])
        return {pattern for pattern in self.patterns if fits and fnmatchcase(name, pattern)}


def listed_rows():
    section = PAGE.read_text().partition("\n## Differences from CUDA\n")[2].partition("\n## ")[0]
    for line in re.findall(r"^\| `.*", section, re.MULTILINE):
        *cells, reason = line.strip("| ").split(" | ")
        assert reason.endswith("."), line
        yield Row(*(re.findall(r"`(.+?)`", cell) for cell in cells))


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def on_cuda(gpu, tmp_path_factory):
    return decisions.on_cuda(gpu, tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="module")
def on_the_rig(gpu, tmp_path_factory):
    return decisions.on_the_rig(gpu, tmp_path_factory.mktemp("rig"))


@pytest.mark.parametrize("kind", decisions.KINDS)
def test_the_differences_are_exactly_those_listed(gpu, kind, on_cuda, on_the_rig):
    cuda, rig = on_cuda[kind], on_the_rig[kind]
    pairs = [(name, cuda.get(name), rig.get(name)) for name in sorted(cuda | rig)]
    differences = [each for each in pairs if each[1] != each[2]]
    rows = [row for row in listed_rows() if row.applies_to(gpu, kind)]

    unlisted = [each for each in differences if not any(row.matches(*each) for row in rows)]
    assert unlisted == [], f"Close these differences, or list them in {PAGE.name}."
    used = {pattern for row in rows for each in differences for pattern in row.matches(*each)}
    gone = {pattern for row in rows for pattern in row.patterns} - used
    assert gone == set(), f"These no longer differ, so take them out of {PAGE.name}."


def test_the_comparison_covers_the_choices_that_matter(gpu, on_cuda):
    kimi, dense = on_cuda["kimi"], on_cuda["dense"]
    for found in on_cuda.values():
        assert found["device_config.device_type"] == "cuda"
        assert found["compilation_config.cudagraph_mode"] == "FULL_AND_PIECEWISE"
        assert {
            found["cache_config.enable_extensible_kv_cache"],
            found["cache_config.enable_prefix_caching"],
            found["scheduler_config.async_scheduling"],
            found["fused_sampler"],
        } == {"True"}
    chosen = (
        dense["Attention.backend"],
        kimi["MLAAttention.prefill_backend.vllm_flash_attn_version"],
    )
    assert chosen == {"B200": ("FLASHINFER", "4"), "H200": ("FLASH_ATTN", "3")}[gpu]
