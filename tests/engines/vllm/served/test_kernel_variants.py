"""A new batch shape must never compile a kernel."""

from tests.engines.vllm.support.harness import CHUNKED, LONG, MEDIUM, SHORT


def test_every_specialisation_key_seen_while_serving_was_warmed(eager_fp16):
    def keys(llm):
        from vllm import SamplingParams

        from bench import variants

        with variants.shadow("sm_100") as served:
            for prompts in ([SHORT], [SHORT, LONG, CHUNKED], [MEDIUM] * 8):
                sampling = SamplingParams(max_tokens=2, top_k=5, logprobs=1, seed=0)
                requests = [{"prompt_token_ids": prompt} for prompt in prompts]
                llm.generate(requests, sampling, use_tqdm=False)
        seen = {name: set(each.by_key) for name, each in served.items() if each.grids}
        return variants.warmed("sm_100"), seen, served["probe"].grids

    eager_fp16.engine.plant()
    warmed, served, grids = eager_fp16.engine.on_llm(keys)
    assert served == {name: warmed[name] for name in ("begin", "probe")}
    assert len(set(grids)) > 3
