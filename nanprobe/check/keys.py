"""What the keys mean in vLLM's and SGLang's replies, and in what clients print of them."""

ANSWER = {"content", "text", "delta", "output", "output_text", "generated_text", "completion"}
ANSWER |= {"response", "reply", "answer", "assistant", "arguments", "partial_json"}
REASONING = {"reasoning", "reasoning_content", "thinking"}
TOKENS = {"token", "tokens"}
TOKEN_IDS = {"token_ids", "token_id", "output_ids", "output_token_ids"}
LOGPROBS = {"logprob", "token_logprobs"}
SGLANG_LOGPROBS = "output_token_logprobs"  # each is a logprob, a token's id and its text
FINISH = {"finish_reason", "stop_reason"}
IDS = ("id", "request_id", "rid")
CHOICES = ("choices", "outputs")
# What the caller sent, and candidates that were not sampled: masks put those at -9999.
NOT_GENERATED = {"prompt", "prompts", "prompt_text", "prompt_token_ids", "prompt_logprobs"}
NOT_GENERATED |= {"input", "inputs", "input_ids", "input_messages", "input_token_logprobs"}
NOT_GENERATED |= {"instructions", "system", "user", "question", "query", "request", "obj"}
NOT_GENERATED |= {"params", "sampling_params", "tools", "metadata", "bytes", "text_offset"}
NOT_GENERATED |= {"top_logprobs", "input_top_logprobs", "output_top_logprobs"}
# Where a log collector, a proxy or an error keeps a line of text.
WRAPPED = {"log", "message", "msg", "line", "body", "data", "error", "detail"}

# The keys that are read even with no braces around them.
FRAGMENT_KEYS = {
    *ANSWER,
    *REASONING,
    *TOKENS,
    *TOKEN_IDS,
    *LOGPROBS,
    SGLANG_LOGPROBS,
    *FINISH,
    *IDS,
    *CHOICES,
    *NOT_GENERATED,
    "messages",
    "role",
}
