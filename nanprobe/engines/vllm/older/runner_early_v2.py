"""The V2 model runner of 0.27 to 0.33, and its drafters. From 0.29 it is every model's default."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nanprobe.engines.common.patching import Observer, observe
from nanprobe.engines.vllm.runner import OnLogits, Paging, RunnerSeams
from nanprobe.errors import NanprobeError

# Today all of these derive from `AutoRegressiveSpeculator`.
ONE_ROW_A_REQUEST = {
    "PlainDraftModelSpeculator",
    "StandaloneARSpeculator",
    "TargetDependentARSpeculator",
}


def is_present(runner: Any) -> bool:
    state = getattr(runner, "model_state", None)
    return hasattr(runner, "input_buffers") and not hasattr(state, "compute_sample_logits")


class EarlyRunnerV2(RunnerSeams):
    runner: Any  # not today's class

    def require_steps(self) -> None:
        from vllm.v1.worker.gpu.input_batch import InputBatch

        super().require_steps()
        if "num_computed_tokens_np" not in InputBatch.__dataclass_fields__:  # 0.18 and 0.20
            raise NanprobeError(
                "this vLLM's V2 model runner does not say how long its requests are. "
                "Unset VLLM_USE_V2_MODEL_RUNNER"
            )

    def takes_embeddings(self) -> bool:
        if hasattr(self.runner, "uses_inputs_embeds"):  # from 0.29
            return super().takes_embeddings()
        return bool(self.runner.supports_mm_inputs and self.runner.is_first_pp_rank)

    def _graph_shape(self, *arguments: Any) -> Any:
        return next(each for each in arguments if hasattr(each, "cg_mode"))  # it moved in 0.28

    def paging(self, group: int, layer_name: str) -> Paging:
        tables, buffers = self.runner.block_tables, self.runner.input_buffers
        if not hasattr(tables, "kernel_block_sizes"):  # from 0.32
            return super().paging(group, layer_name)
        # The runner's own table is already one of the kernel's pages.
        indices = {
            "block_table": tables.input_block_tables[group],
            "seq_lens": buffers.seq_lens,
            "query_start_loc": buffers.query_start_loc,
        }
        page_size = tables.kernel_block_sizes[group]
        return Paging(page_size, indices, tables.block_sizes[group] // page_size)

    def on_embeddings(self, probe: Callable[[Tensor | None], None]) -> None:
        if hasattr(self.runner.model_state, "prepare_inputs_embeds"):  # from 0.29
            super().on_embeddings(probe)
            return
        for name in ("get_mm_embeddings", "dummy_inputs_embeds"):
            observe(self.runner.model_state, name, after=lambda result, *_, **__: probe(result))

    def on_logits(self, probe: OnLogits) -> None:
        sampling: list[bool] = []  # prompt logprobs compute logits too, for other rows

        def computed(logits: Tensor, hidden_states: Tensor) -> None:
            if sampling:
                probe(logits, hidden_states)

        observe(self.runner.get_model(), "compute_logits", after=computed)
        observe(
            self.runner, "sample", before=lambda *_: sampling.append(True), always=sampling.clear
        )


def drafts_through_model(speculator: Any) -> bool:
    """Whether the drafter calls its model's head directly, as it does up to 0.31."""
    return not hasattr(speculator, "compute_draft_logits")


def listen_to_drafts(model: Any, on_logits: Observer, on_top_tokens: Observer) -> None:
    observe(model, "compute_logits", after=on_logits)
    if hasattr(model, "get_top_tokens"):
        observe(model, "get_top_tokens", after=on_top_tokens)
