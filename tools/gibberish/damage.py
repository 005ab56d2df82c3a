"""Damages real models as faults do, and samples from them.

python -m gibberish.damage OUTPUT.jsonl MODEL SAMPLES_FOR_EACH_DAMAGE SEED [TOKENS]
"""

import base64
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import transformers

MODELS = {
    "smollm+tekken": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm+chinese": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
# Which of Tekken's tokens are added. Kimi's vocabulary is mostly English and Chinese.
ADDED = {"smollm+tekken": r"[^\x00-\x7f]", "smollm+chinese": r"[\u3000-\u9fff\uff00-\uff5f]"}
# The modules whose output each damage spoils, under the names of all three architectures.
DAMAGES = {
    "cache": r"\.(k_proj|v_proj|c_attn|key|value)$",
    "mlp": r"(\.mlp|\d\.output\.dense)$",
    "logits": r"^lm_head$",
}
PROMPTS = (
    "The user asks why the sky is blue. Let me think about how light is scattered by the air.",
    "Here is a Python function that merges two sorted lists, and an account of how it works.",
    "To solve 3x + 7 = 22, we first take 7 from both sides, and then we check the result by hand.",
    "The old keeper climbed the stairs of the lighthouse for the last time, and he looked out.",
    "These are the steps to install the server on Linux, with the commands that you need to run.",
    "A good dinner for four people need not take long to cook. This recipe has just six things.",
    "The report for the third quarter shows that sales rose in Europe, but they fell in Asia.",
    "Thank you for your message. I have looked into the problem with your order, and I found it.",
)


def tekken() -> list[bytes]:
    """Mistral's 130,072 tokens, commonest first. They come with one of vLLM's dependencies."""
    file = resources.files("mistral_common") / "data" / "tekken_240911.json"
    tokens = json.loads(file.read_bytes())["vocab"][:130_072]
    return [base64.b64decode(token["token_bytes"]) for token in tokens]


def add_tekken(model: Any, tokenizer: Any, pattern: str) -> list[str]:
    """Give an English model Tekken's other languages. A new row is the mean of its pieces'."""
    words = [token.decode(errors="ignore") for token in tekken()]
    words = sorted({word for word in words if re.search(pattern, word)})
    old = model.get_input_embeddings().weight.clone()
    rows = torch.stack([old[ids].mean(0) for ids in tokenizer(words).input_ids])
    model.resize_token_embeddings(len(old) + len(words), mean_resizing=False)
    model.get_input_embeddings().weight[len(old) :] = rows
    return words


def misread(share: torch.Tensor, _module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    """Make a share of the values come from a wrong address."""
    width = output.shape[-1]
    return output.where(torch.rand(width) >= share, output[..., torch.randperm(width)])


def blur(share: torch.Tensor, _module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output + torch.randn_like(output) * (2 + 3 * share)


@contextlib.contextmanager
def damaged(model: Any, damage: str, rows: int) -> Iterator[None]:
    """Each row has its own strength of damage, and its own half of the modules."""
    share = torch.linspace(0.25, 0.75, rows)[torch.randperm(rows), None, None]
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if re.search(DAMAGES[damage], name):
                in_half = partial(misread, share * (torch.rand_like(share) < 0.5))
                hook = partial(blur, share) if damage == "logits" else in_half
                hooks.enter_context(module.register_forward_hook(hook))
        yield


def draw(logits: torch.Tensor, special: list[int]) -> torch.Tensor:
    """Sample at temperature 1, and let no reply end early."""
    logits[..., special] = -torch.inf
    total = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(total, torch.rand_like(total[..., :1]) * total[..., -1:])[..., 0]


def continued(
    model: Any, prompts: torch.Tensor, damage: str, tokenizer: Any, length: int
) -> torch.Tensor:
    step = model(prompts[:, :-1], logits_to_keep=1)
    tokens = [prompts[:, -1]]
    with damaged(model, damage, len(prompts)):
        for _ in range(length):
            step = model(tokens[-1][:, None], cache=step.past_key_values)
            tokens.append(draw(step.logits[:, -1], tokenizer.all_special_ids))
    return torch.stack(tokens[1:], 1)


def filled(
    model: Any, prompts: torch.Tensor, damage: str, tokenizer: Any, length: int
) -> torch.Tensor:
    """A masked model cannot continue a text, so it fills in blanks, every third in each pass."""
    start = prompts.shape[1]
    tokens = torch.nn.functional.pad(prompts, (0, length), value=tokenizer.mask_token_id)
    with damaged(model, damage, len(prompts)):
        for first in range(start, start + 3):
            hidden = model.base_model(tokens).last_hidden_state[:, first::3]
            for row, states in zip(tokens, hidden, strict=True):
                row[first::3] = draw(model.lm_head(states[None])[0], tokenizer.all_special_ids)
    return tokens[:, start:]


@torch.no_grad()
def samples(name: str, rows: int, length: int) -> Iterator[dict[str, str]]:
    is_masked = name == "xlm-roberta"
    kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(MODELS[name], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    added = add_tekken(model, tokenizer, ADDED[name]) if name in ADDED else []
    prompts = torch.tensor([tokenizer(PROMPTS[n % 8]).input_ids[:16] for n in range(rows)])
    size = len(tokenizer)
    for damage in DAMAGES:
        replies = (filled if is_masked else continued)(model, prompts, damage, tokenizer, length)
        for reply in replies.tolist():
            ids = [
                piece
                for token in reply
                for piece in ([token] if token < size else tokenizer(added[token - size]).input_ids)
            ]
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            yield {"model": name, "damage": damage, "text": text}


def main(output: str, name: str, rows: str, seed: str, length: str = "96") -> None:
    torch.set_num_threads(1)
    torch.manual_seed(int(seed))
    with Path(output).open("a") as file:
        file.writelines(json.dumps(each) + "\n" for each in samples(name, int(rows), int(length)))


if __name__ == "__main__":
    main(*sys.argv[1:])
