"""What the keys mean in vLLM's and SGLang's replies, and in what clients print of them."""

import re

ANSWER = {"content", "text", "delta", "output", "output_text", "generated_text", "completion"}
ANSWER |= {"response", "reply", "answer", "assistant", "arguments", "partial_json"}
REASONING = {"reasoning", "reasoning_content", "thinking"}
TOKENS = {"token", "tokens"}
TOKEN_IDS = {"token_ids", "token_id", "output_ids", "output_token_ids"}
LOGPROBS = {"logprob", "token_logprobs", "output_token_logprobs"}
POOLED = re.compile("embeddings?|(?:relevance_)?scores?|probs|float")
FINISH = {"finish_reason", "stop_reason"}
IDS = ("id", "request_id", "rid")
TIMES = ("created", "created_at")
CHOICES = ("choices", "outputs")
# Where a log collector, a proxy or an error keeps a line of text.
WRAPPED = {"log", "message", "msg", "line", "body", "data", "error", "detail"}
# A word that marks what the caller sent, or candidates that were not sampled.
NOT_GENERATED = re.compile(
    r"(?<![a-z])(?<!_to_)(?<!_for_)"
    r"(?i:prompt|input|instruction|system|user|question|query|queries|document|context"
    r"|request|obj|param|metadata|previous|top|stop$|decoded_token|tools)s?"
    r"(?![a-z]|_(?:output|response|reply|answer|result)s?$)"
)
# The keys that are read even with no braces around them.
FRAGMENT_KEYS = {*ANSWER, *REASONING, *TOKENS, *TOKEN_IDS, *LOGPROBS, *FINISH}
FRAGMENT_KEYS |= {*IDS, *TIMES, *CHOICES, "messages", "role"}
