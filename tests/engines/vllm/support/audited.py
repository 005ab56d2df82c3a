"""Serves requests with an audit in every step."""

AUDIT = {"NANPROBE_AUDIT": "1", "NANPROBE_AUDIT_INTERVAL": "0", "NANPROBE_AUDIT_CPU_SHARE": "1"}


def serve(llm, prompts, tokens):
    """Lets each audit finish between steps, so that every step has one."""
    from vllm import SamplingParams

    engine, batch = llm.llm_engine, [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
    llm.enqueue(batch, sampling, use_tqdm=False)
    tracer = engine.model_executor.driver_worker.nanprobe_tracer
    while engine.has_unfinished_requests():
        engine.step()
        tracer.flush(60)
    return tracer.background.describe().audit
