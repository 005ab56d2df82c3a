"""Holds the rig's replies against Transformers in fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM


def assert_logprobs_match(model, prompts, replies, tokens):
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + reply.token_ids])).logits[0]
        expected = logits[len(prompt) - 1 : -1].log_softmax(-1)[range(tokens), reply.token_ids]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=0.02)
