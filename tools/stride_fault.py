"""Meets the top-p stride fault of vLLM 0.18 and 0.20 on the rig. See docs/guide/stride-fault.md.

Nothing is planted: the kernel is the release's own, and every weight is finite.
"""

import json
import math
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor

from rig import Engine, checkpoint

REQUESTS = 192
VOCABULARY = 100_278  # which vLLM pads to 100,288
END_OF_TEXT = 100_257
FULL_STOP = 13


def write_model(folder: Path) -> Path:
    """The rig's Llama with a real vocabulary. After a full stop it is sure that the text ends."""

    def widen(weights: dict[str, Tensor]) -> None:
        embeddings = weights["model.embed_tokens.weight"]
        count, width = embeddings.shape
        weights["model.embed_tokens.weight"] = embeddings[torch.arange(VOCABULARY) % count]
        head = torch.randn(VOCABULARY, width, generator=torch.Generator().manual_seed(0))
        head[END_OF_TEXT] = embeddings[FULL_STOP] * 1.5
        weights["lm_head.weight"] = (head * 8 / math.sqrt(width)).bfloat16()

    model = checkpoint("dense", folder, edit=widen)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
    return model


def compute_logits_in_fp32(worker: Any) -> None:
    """What a trainer does, so that its own logprobs and the server's agree."""

    def project(head: Any, hidden_states: Tensor, bias: None = None) -> Tensor:
        return torch.nn.functional.linear(hidden_states.float(), head.weight.float())

    worker.get_model().lm_head.quant_method.apply = project


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    if folder.exists():
        raise click.UsageError(f"{folder} exists; name a new folder.")
    engine = Engine(
        write_model(folder / "model"),
        folder,
        env={"NANPROBE": "1", "NANPROBE_DIR": str((folder / "incidents").resolve())},
        logprobs_mode="processed_logprobs",
        max_num_seqs=REQUESTS,
        skip_tokenizer_init=True,
    )
    with engine:
        engine.on_workers(compute_logits_in_fp32)
        prompts = [[100 + place, place % 48] for place in range(REQUESTS)]
        replies = engine.generate(prompts, temperature=1, top_p=0.95, logprobs=0, max_tokens=1)
        engine.on_workers(lambda worker: worker.nanprobe_tracer.flush(120))
    broken = [reply.id for reply in replies if math.isnan(reply.logprobs[0])]
    click.echo(f"{len(broken)} of {REQUESTS} replies have a NaN logprob: {' '.join(broken)}")


if __name__ == "__main__":
    main()
