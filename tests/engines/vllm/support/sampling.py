"""Runs requests that each have sampling parameters of their own."""

from bench.sync_guard import SyncGuard

TOKEN, WORD = 64, "a"  # the same thing, in the rig's tokenizer
ONLY = {"allowed_token_ids": [TOKEN]}
BANNED = {**ONLY, "bad_words": [WORD]}
NUCLEUS = {"temperature": 0.8, "top_p": 0.5, "seed": 1}


def generate_each(llm, requests):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    def params(choice=None, **given):
        grammar = choice and StructuredOutputsParams(choice=choice)
        defaults = {"temperature": 0, "max_tokens": 1, "structured_outputs": grammar}
        return SamplingParams(**defaults | given)

    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    ids = llm.enqueue(prompts, [params(**given) for _, given in requests], use_tqdm=False)
    with SyncGuard() as guard:
        llm.wait_for_completion(use_tqdm=False)
    return ids, guard.syncs


def run(traced, requests, *faults):
    """Each request has parameters of its own. Returns their ids, and the incidents."""
    traced.clear()
    traced.engine.plant(*faults)
    ids, syncs = traced.engine.on_llm(generate_each, requests)
    assert syncs == []
    return ids, traced.incidents()
