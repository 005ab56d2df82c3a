"""Made-up replies and logs in the shapes that the servers write. They are model-labelled."""

# ruff: noqa: RUF001

import io
import json

from nanprobe.check import check

ID = "chatcmpl-827b7b66b27097cd"
BANGS = "!" * 40
JSON_ERROR = "Out of range float values are not JSON compliant"
LOG = "(APIServer pid=81) INFO 03-04 08:39:20 [request_logger.py:119] "
GENERATE = ("transformers/generation/utils.py", "_sample", "outputs = self(**inputs)")
SAMPLER = ("srt/layers/sampler.py", "forward", "ids = self.pick(probs)")
METRIC = 'nanprobe_incidents_total{cause="%s",rank="0"} %s\n'
GIBBERISH = (
    " Gebäude投资者.setColumnвания 결과를ครั้ง_PRIVATEמערכת蝴蝶 naprawdę(cursorفريقしていた"
    " Dispose长期以来 оста핵 kiếm.Scheduleประเภท彻底 Bergeيمكنовой"
)
RAGGED = (
    " The user wants to 的 and 3 in\n\n.  of re 我们 it is, 12 (\n the a for 时间ing that\n"
    ' - 0 with can be used to 是 ,\n\n on un 问题 not. 5) de\n is the of 中 " and we need\n'
    "ed 1: as pro一个 to.\n\n 20 or the， st in this case 数据 by\n, an if 4 con 了 the"
)


def traceback(*frames, prefix=""):
    """A device-side assert under these frames, each a file, a function and a line of source."""
    lines = ["Traceback (most recent call last):"]
    for file, function, source in frames:
        lines += [f'  File "/opt/{file}", line 7, in {function}', f"    {source}"]
    lines += ["torch.AcceleratorError: CUDA error: device-side assert triggered"]
    return "".join(f"{prefix}{line}\n" for line in lines)


def pooled(reply_id="embd-b9c07b6b3d6682d1", **item):
    return {"id": reply_id, "object": "list", "data": [{"index": 0, **item}]}


def offline(request_id, prompt_tokens, text, tokens=4):
    return (
        f"RequestOutput(request_id={request_id}, prompt='Hi', "
        f"prompt_token_ids={[5] * prompt_tokens}, outputs=[CompletionOutput(index=0, "
        f"text={text!r}, token_ids={[7] * tokens}, finish_reason=length)], finished=True)"
    )


def checked(text):
    return check(io.BytesIO(text if isinstance(text, bytes) else text.encode()), "it", [])


def chat(content, finish="length", *, reply_id=ID, tokens=40, choice=None, **message):
    message = {"role": "assistant", "content": content, "reasoning": None, **message}
    choice = {"index": 0, "message": message, "finish_reason": finish, **(choice or {})}
    usage = {"prompt_tokens": 9, "completion_tokens": tokens}
    return {"id": reply_id, "object": "chat.completion", "choices": [choice], "usage": usage}


def completion(*texts, reply_id="cmpl-b9c07b6b3d6682d1", **more):
    choices = [
        {"index": index, "text": text, "finish_reason": "length", **more}
        for index, text in enumerate(texts)
    ]
    return {"id": reply_id, "object": "text_completion", "choices": choices}


def with_logprobs(*values, top=-9999.0):
    rivals = [{"token": "x", "logprob": top}]
    content = [{"token": "a", "logprob": value, "top_logprobs": rivals} for value in values]
    return chat("a" * len(values), choice={"logprobs": {"content": content}})


def response(text, kind="message"):
    item = {"id": "msg_89d7", "type": kind, "content": [{"type": "output_text", "text": text}]}
    return {
        "id": "resp_82c12bcfb6a86359",
        "incomplete_details": {"reason": "max_output_tokens"},
        "instructions": BANGS,
        "object": "response",
        "output": [item] if text else [],
    }


def anthropic(*blocks):
    return {"id": ID, "type": "message", "content": list(blocks), "stop_reason": "max_tokens"}


def sglang(text, ids, finish=None, **more):
    info = {"id": "5c1f", "finish_reason": finish or {"type": "length", "length": 8}, **more}
    return {"text": text, "output_ids": ids, "meta_info": info}


def error(message):
    return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": 400}}


def chunk(text, finish=None, *, reply_id=ID, index=0, key="content"):
    choice = {"index": index, "delta": {key: text}, "finish_reason": finish}
    return {"id": reply_id, "object": "chat.completion.chunk", "choices": [choice]}


def sse(*events):
    lines = (
        (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n"
        for each in events
    )
    return "".join(lines) + "data: [DONE]\n"


def response_stream(text):
    return sse(
        {"response": response("") | {"incomplete_details": None}, "type": "response.created"},
        *({"delta": c, "item_id": "msg_89d7", "type": "response.output_text.delta"} for c in text),
        {"text": text, "type": "response.output_text.done"},
        {"response": response(text), "type": "response.incomplete"},
    )


def anthropic_stream(text):
    return sse(
        {"type": "message_start", "message": anthropic() | {"stop_reason": None}},
        *({"type": "content_block_delta", "delta": {"text": c}, "index": 0} for c in text),
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
    )


def _texts(cases):
    return {name: each if isinstance(each, str) else json.dumps(each) for name, each in cases}


RUNS = _texts(
    [
        ("completion", completion("!!!!")),
        ("second choice", completion("Fine.", "!!!!!!")),
        ("null content", chat(None, reasoning=BANGS)),
        ("older reasoning key", chat(None, "stop", reasoning_content="!" * 10)),
        ("after sound reasoning", chat("!!!!!", reasoning="The user wants a sum.")),
        ("in mid-sentence", chat("The capital of France is" + "!" * 9)),
        ("after an echoed prompt", chat("Say hello.!!!!!", tokens=5)),
        ("recovers", chat("Well" + "!" * 300 + " and so on.", "stop")),
        ("tool call", chat(None, tool_calls=[{"function": {"arguments": '{"a": ' + BANGS}}])),
        ("responses", response("!!!!!!", "reasoning")),
        ("anthropic", anthropic({"type": "thinking", "thinking": "!!!!!!"})),
        ("batch", {"id": "vllm-1", "custom_id": "a", "response": {"body": chat(BANGS)}}),
        ("sglang", sglang("!!!!!!!!", None)),
        ("array", [chat("Fine.", "stop", reply_id="a"), chat(BANGS)]),
        ("conversation", {"messages": [{"role": "user"}, {"role": "assistant", "content": BANGS}]}),
        ("stream", sse(*[chunk("!", key="reasoning")] * 6, chunk("", "length"))),
        ("stream cut off", sse(*[chunk("!")] * 9)[:-70]),
        ("two streams", sse(*[chunk("!"), chunk("a", reply_id="b"), chunk("c", index=1)] * 5)),
        ("responses stream", response_stream("!!!!")),
        ("anthropic stream", anthropic_stream("!!!!")),
        ("vllm log", f"{LOG}Generated response {ID}: output: '!!!!', finish_reason: length"),
        ("streamed log", f"{LOG}Generated response {ID} (streaming delta): output: '!'\n" * 5),
        ("docker log", {"log": f"{LOG}Generated response {ID}: output: '{BANGS}'\n"}),
        ("client log", f"2026-03-04 08:00:01 INFO got response: {BANGS}"),
        (
            "sglang log",
            "[2026-03-04 08:00:01] Finish: obj=GenerateReqInput(text='Hi', rid='5c1f'), "
            f"out={sglang(BANGS, None)!r}",
        ),
        ("dict repr", repr(chat(None, reasoning=BANGS))),
        (
            "client repr",
            f"ChatCompletion(id='{ID}', choices=[Choice(finish_reason='length', index=0, "
            "message=ChatCompletionMessage(content=None, role='assistant', "
            "reasoning='It\\'s \"fine\"!!!!!!!!!'))], usage=CompletionUsage(completion_tokens=9))",
        ),
        ("offline example", "Prompt: 'Hello, my name is', Generated text: '!!!!!!!!!!!!!!!!'"),
        ("cut in a string", json.dumps(chat(BANGS)).split(BANGS)[0] + "!" * 12),
        ("cut line first", json.dumps(chat("Fine."))[:110] + "\n" + json.dumps(chat(BANGS))),
        ("fragment", '  "content": null,\n  "reasoning": "!!!!!!!!!!"\n },\n'),
        ("bare", "!!!!!!"),
        ("bare sentence", f"The answer is{BANGS}..."),
        ("pasted in a question", "Why do I get this?\n```\n!!!!!!!!!!!!!!!!\n```\n"),
        ("vllm bench", {"date": "20260304-080001", "generated_texts": ["Fine.", f"It{BANGS}"]}),
        ("a key of the user's own", {"rollouts": [{"prompt": "Hi", "gen": "!" * 8}]}),
        ("a key that names its prompt", {"prompt_response": BANGS}),
        ("a key that names whom it answers", {"response_to_user": BANGS}),
        ("two replies under unlike labels", f"What is 2+2?\n{BANGS}\nTell me a joke\n{BANGS}\n"),
        ("three such replies", f"I get this\n{BANGS}\nand again\n{BANGS}\nthen\n{BANGS}"),
        ("logged under any key", f"{LOG}step=3 gens=['{BANGS}', 'Fine.']"),
        ("a proxy's message", {"message": BANGS}),
        ("two pasted", f"The capital is{BANGS}\nTwo and two make{BANGS}"),
        ("two pasted bare", f"I get:\n{BANGS}\n{BANGS}"),
        ("two labelled", f"Try 1\n{BANGS}\n\nTry 2\n{BANGS}"),
        ("two under questions", f"Why?\n{BANGS}\nAnd the sea?\n{BANGS}"),
        ("two fenced", f"One:\n```\n{BANGS}\n```\nand\n```\n{BANGS}\n```\n"),
        ("two printed", repr([f"It is{BANGS}", f"Yes{BANGS}"])),
        ("dialogue", "User: hello\nAssistant: !!!!!!!!"),
    ]
)
OTHER_SIGNS = {
    "token_zero": _texts(
        [
            ("ids", chat(None, choice={"token_ids": [0, 0]})),
            ("ids as a table exports them", completion("", token_ids=[0.0, "0", 0])),
            ("ids after text", completion("Sure", token_ids=[913, 0, 0, 0])),
            ("tokens as ids", completion("", logprobs={"tokens": ["token_id:0"] * 4})),
            ("special token", chat("<｜begin▁of▁sentence｜>" * 6)),
            *(
                (token, chat(f"Well, so{token * 9}"))
                for token in (
                    "[PAD]",
                    "[PAD151935]",
                    "<|pad|>",
                    "<unused0>",
                    "]!p~[",
                    "<|endoftext|>",
                )
            ),
            ("spaced", chat("Well" + " [UNK]" * 9)),
            ("special and bare", "Well, so" + "[PAD]" * 40),
            ("special in vllm bench", {"generated_texts": ["<｜▁pad▁｜>" * 8]}),
            ("special and recovers", chat("Well" + "<pad>" * 300 + " then", "stop")),
            ("sglang ids", sglang("", [0] * 8)),
            ("offline", "RequestOutput(outputs=[CompletionOutput(text='', token_ids=(0, 0, 0))])"),
        ]
    ),
    "nan_logprobs": _texts(
        [
            ("bare NaN", with_logprobs(-0.5, float("nan"))),
            ("streamed as null", sse(with_logprobs(None, None))),
            ("sglang null", sglang("ab", None, output_token_logprobs=[[None, 5, None]] * 2)),
            ("repr", "CompletionOutput(text='a', logprobs=[{7: Logprob(logprob=nan, rank=0)}])"),
        ]
    ),
    "clamped_logprobs": _texts(
        [
            ("chat", with_logprobs(-9999.0, -9999.0)),
            ("from the middle on", with_logprobs(-0.1, -9999, -9999, -9999)),
            ("completion logprobs", completion("ab", logprobs={"token_logprobs": [-9999.0] * 2})),
        ]
    ),
    "nan_output": _texts(
        [
            ("null embedding", pooled(embedding=[None] * 8)),
            ("with no id", {"data": [{"embedding": [None, None]}]}),
            ("partly null", pooled(embedding=[0.5, None, 0.25])),
            ("null score", pooled(score=None)),
            ("rerank", {"results": [{"index": 1, "relevance_score": None}]}),
            ("classes", pooled(probs=[None, None])),
            ("pooling", pooled(data=[[0.5, 0.5], [None, None]])),
            ("cohere", {"embeddings": {"float": [[None, None]]}}),
            ("client's embedding", "Embedding(embedding=[nan, nan], index=0)"),
            ("offline score", "ScoringRequestOutput(outputs=ScoringOutput(score=nan))"),
            ("offline pooling", "PoolingOutput(data=tensor([nan, nan, nan]))"),
            ("printed tensor", "tensor([[nan, nan, nan, nan, nan]], device='cuda:0')"),
        ]
    ),
    "sampler_assert": _texts(
        [
            ("plain", traceback((*GENERATE[:2], "tokens = torch.multinomial(probs, 1)"))),
            ("logged", traceback((*SAMPLER[:2], "probs.multinomial(1)"), prefix=LOG)),
            ("in a string", {"errors": [traceback((*SAMPLER[:2], "torch.multinomial(p, 1)"))]}),
        ]
    ),
    "incident": _texts(
        [
            ("counted incidents", METRIC % ("cache", "0.0") + METRIC % ("computed", "2.0")),
            ("poisoned", 'nanprobe_poisoned{rank="0"} 1.0'),
        ]
    ),
    "nan_json_error": _texts(
        [
            ("body", error(JSON_ERROR)),
            ("flat body", {"object": "error", "message": f"{JSON_ERROR}: nan"}),
            ("exception", f"openai.BadRequestError: Error code: 400 - {error(JSON_ERROR)}"),
            ("traceback", f"{LOG}    return _iterencode(o, 0)\n{LOG}ValueError: {JSON_ERROR}: nan"),
            ("after a prompt", f"Prompt: hello\nValueError: {JSON_ERROR}"),
        ]
    ),
    "token_rank_error": _texts(
        [
            ("rust body", error("decode failed: token_ranks must be >= 1 for decoded logprobs")),
            ("escaped", json.dumps(error("token_ranks must be >= 1")).replace(">", "\\u003e")),
            ("rust log", "2026-03-04T08:00:01Z ERROR client: error=token_ranks must be >= 1 for"),
        ]
    ),
    "nan_logged": _texts(
        [
            ("raised", f"{LOG}RuntimeError: NaNs detected in logits: {{'{ID}-99b2333c': 512}}"),
            ("counted", f"{LOG}Engine 000: Running: 0 reqs, Corrupted: 10 reqs"),
            ("metric", 'vllm:corrupted_requests_total{engine="0",model_name="m"} 13.0'),
            ("sampler", "[08:00:01 TP0] Detected errors during sampling! NaN in the logits."),
            ("stopped", sglang("a", [4], {"type": "stop", "matched": "NaN happened"})),
            ("torch", "RuntimeError: probability tensor contains either `inf`, `nan` or element"),
        ]
    ),
}
POSSIBLE = _texts(
    [
        ("gibberish", chat(None, reasoning=GIBBERISH)),
        ("bare gibberish", GIBBERISH),
        ("gibberish in a log", f"{LOG}Generated response {ID}: output: {GIBBERISH!r}"),
        ("gibberish after sense", chat("A long and sound answer. " * 2000 + GIBBERISH)),
        ("spaced gibberish", "投资 вания 결과 ครั้ง cursor فريق 蝴蝶 оста 핵심 يمكن 彻底 ประ овой"),
        (
            "two scripts",
            " walked投资者 Dispose长期.setColumn蝴蝶ingly彻底 Berge发动机 cursor显然_PRIVATE"
            "招聘 nap农村 lately签订tion冰箱 Sched高峰 unless",
        ),
        ("ragged", chat(None, reasoning=RAGGED)),
        ("assert in a sampler", traceback(SAMPLER, ("torch/_ops.py", "__call__", "op()"))),
        ("two pasted in a question", f"It is{BANGS}\nYes{BANGS}\nWhy is that?"),
        ("a word in brackets", {"text": "[Music] " * 8}),
        ("no text at all", chat(None)),
        ("minus infinity", error(f"{JSON_ERROR}: -inf")),
        ("long run that stopped", chat("So" + BANGS, "stop")),
    ]
)
SOUND_TEXTS = {
    "chinese": "今天天气很好，我们去公园散步吧！！！！湖边的柳树已经发芽了。",
    "chinese with terms": "使用vLLM部署Kimi模型时 KV cache的block大小 影响decode 的速度。"
    "先用pip安装torch 再设置CUDA环境 然后在config里把dtype改成 bf16就可以了。",
    "japanese": "PythonでJSONファイルを読み込むには、jsonモジュールのload関数を使います。",
    "korean": "vLLM은 GPU에서 LLM을 빠르게 실행합니다. 大韓民國의 수도는 서울입니다.",
    "russian": "Запустите Docker-контейнер и проверьте GPU: 你好 значит «привет».",
    "translations": "Hello, Привет, 你好, こんにちは, 안녕하세요, مرحبا, שלום, नमस्ते, สวัสดี, Γειά",
    "greetings": "Hello Привет 你好 안녕하세요 مرحبا שלום नमस्ते สวัสดี Γειά",
    "table": "| ru | zh | ko | ar |\n|---|---|---|---|\n" + "| вода | 水 | 물 | ماء |\n" * 9,
    "word list": "apple苹果 pear梨 peach桃子 grape葡萄 lemon柠檬 melon甜瓜 plum李子 fig无花果",
    "mathematics": "Let Δx → 0 and λ = 5 μm; then πr² ≈ Σf(x)Δx, where 角度θ is small.",
    "base64": "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAYAAADED76LAAAAGXRFWHRTb2Z0d2FyZQ==" * 9,
    "code": f'if (!!ready) {{\n  print("{BANGS}")\n}}\nbanner = "{BANGS}"',
    "fortran": f"{'!' * 72}\n! Solves the heat equation\nprogram heat\nend program",
    "banner": f"{BANGS}\nDO NOT UNPLUG\n{BANGS}",
    "rules": f"Title\n{'=' * 70}\n\n{'-' * 70}\n{'*' * 70}",
    "excited": "WE WON!!!!!!!! I can't believe it!!!! 🎉🎉🎉 Best day ever!!!!!!!!!!!!!!!!",
    "reasoning": "Hmm, so x = 3? Wait, no: 2x + 1 = 7, so 2x = 6... x = 3. OK. But the user said "
    "'integer', so... yes. Let me re-check (just in case): 2*3 + 1 = 7 ✓. Or is it 17? No. Good.\n"
    "\nActually, wait. They wrote 答案 (answer) and 步骤 (steps), so I should give both.",
    "latex": r"Let $f(x)=\sum_{n\ge 0} a_n x^n$, so that \[ \int_0^1 f'(t)\,dt = \frac{\pi^2}{6} "
    r"- \left(1+\tfrac12\right)^{-k}. \] Since $|a_n| \le C/n!$ for all $n \in \mathbb{N}$, "
    r"we get $\boxed{e^{i\theta}}$ by (3.2).",
    "lesson": "The word 学习 (xuéxí) means to study, and 学 alone is to learn. Use 了 after a verb "
    "for a finished act, 的 for possession, and 吗 to ask: 你好吗? In Japanese it is 勉強 "
    "(benkyō), in Korean 공부 (gongbu), and in Russian учёба.",
    "chat in two languages": "这个 PR 我 review 过了, looks good, "
    "但是 test 没 cover 到 edge case\n"
    "你 rebase 一下 main 然后 force push\nok 我 check 下 CI 的 log\n"
    "好像是 timeout 了, retry 就 pass",
    "verse": "so much of\nthe rain\n\nis in the\nwaiting, and\nnot\n\nin the fall of it\non a tin\n"
    "roof, or\nthe\n\nslow grey\nhour after",
    "chess": "1. e4 e5 2. Nf3 Nc6 3. Bb5 a6!? 4. Ba4 Nf6 5. O-O Be7 "
    "(5... Nxe4 6. d4 b5 is the Open) "
    "6. Re1 b5 7. Bb3 d6 8. c3 O-O 9. h3 Na5?! 10. Bc2 c5 11. d4 Qc7, and White is +0.3.",
    "shell": r"""find . -name '*.log' -mtime +7 | xargs -r sed -E 's/^([a-z]+):\s*(.*)$/\2 \1/' """
    r"""| awk -F, '{s[$1]+=$3} END {for (k in s) print k, s[k]}' 2>&1 >"${OUT:-/dev/null}" """,
    "markup": "<div><div><div><div>a[0][0][0][0]<br><br><br><br></div></div></div></div>",
    "box": f"{BANGS}\n!!!!{'STOP':^32}!!!!\n{BANGS}",
    "introduced banner": f"Here it is:\n{BANGS}\nDO NOT UNPLUG\n{BANGS}",
    "banner with spaces after its lines": f"Here it is: \n{BANGS}  \nDO NOT UNPLUG \n{BANGS}\t\n",
    "calm banner": f"Here it is:\n{BANGS}\nMind the gap\n{BANGS}\nPrint it in red.",
    "echoed image": f"<|vision_start|>{'<|image_pad|>' * 500}<|vision_end|>What is it? A cat.",
    "thinking": "<think>Two and two.</think>Four!",
    "about NaN": "NaN means not a number, and -9999 often stands for a missing value.",
}
SOUND = _texts(
    [
        *((f"bare {name}", text) for name, text in SOUND_TEXTS.items()),
        *((f"reply {name}", chat(text, "stop")) for name, text in SOUND_TEXTS.items()),
        ("explains the error", chat(f'"{JSON_ERROR}" means NaN.', "stop")),
        ("cut short while excited", chat("Great news!!!")),
        ("cut short while reasoning", chat(None, reasoning="First, the user asks")),
        ("tool call alone", chat(None, tool_calls=[{"id": "call_1"}])),
        ("token 0 ends it", chat(None, "stop", choice={"token_ids": [0]})),
        ("token 0 is a real one", completion("Hi! Yes!", token_ids=[12, 0, 77, 0])),
        ("padding", completion("Done</s>" + "<pad>" * 8, finish_reason="stop")),
        ("printed batch", repr(["<pad> Ja.</s>" + "<pad>" * 300, "Nein.</s>" + "<pad>" * 40])),
        ("padded with its end token", {"texts": ["Yes." + "<|endoftext|>" * 300]}),
        ("padded on the left", repr(["<pad>" * 300 + "Hello there", "[PAD] " * 99 + "[CLS] Hi"])),
        ("prompts by any name", {"user_prompt": BANGS, "Questions": [BANGS], "stop": [BANGS]}),
        ("embedding", pooled(embedding=[0.5, 0.0], text=BANGS)),
        ("reranked", {"results": [{"index": 0, "document": {"text": BANGS}, "score": 0.0}]}),
        ("not scored yet", {"name": "a", "score": None, "embedding": None, "data": [1, None]}),
        ("assert in a model", traceback(GENERATE, ("models/llama.py", "forward", "embed(ids)"))),
        ("assert in an upsampler", traceback(("samples/net.py", "upsample", "x[ids]"))),
        ("sampler without an assert", traceback(SAMPLER).replace("device-side assert", "fault")),
        ("quiet metrics", METRIC % ("computed", "0.0") + 'nanprobe_steps_total{rank="0"} 9.0'),
        ("a capture's metric", METRIC % ("manual", "1.0")),
        ("masked rivals", with_logprobs(-0.1, 0.0, -0.2)),
        ("one forced token", with_logprobs(-0.1, -9999.0, -0.2)),
        ("echo", completion("Hi you", logprobs={"token_logprobs": [None, -1.5]})),
        ("prompt ids", completion("Hi", prompt_token_ids=[0] * 9, prompt_text=BANGS)),
        ("request", {"messages": [{"role": "user", "content": BANGS + JSON_ERROR}]}),
        ("sglang request", {"text": BANGS, "sampling_params": {"temperature": 0}}),
        ("curl", f'curl localhost -d \'{{\n "prompt": "{BANGS}"\n}}\'\n{completion("Hi")}'),
        ("instructions", response("Fine.")),
        ("logged prompt", f"{LOG}Request a details: prompt: '{BANGS}', prompt_token_ids: [0,0,0]"),
        ("logged question", f"{LOG}Received request a: prompt: '{JSON_ERROR}?', params: None"),
        ("sglang prompt", f"[08:00:01] Receive: obj=GenerateReqInput(text='{BANGS}', rid='a')"),
        ("user's turn", f"User: help{BANGS}\n{BANGS}!\nAssistant: What is wrong?"),
        ("crash banner", f"{LOG}Started\n!!!!!!! Segfault encountered !!!!!!!\n"),
        ("nothing corrupted", f"{LOG}Corrupted: 0 reqs\nvllm:corrupted_requests_total 0.0"),
        ("quiet tracer", f"{LOG}nanprobe: tracing is on. Incidents go to /state/nanprobe"),
        ("other error", error("This model's maximum context length is 4096 tokens.")),
        ("many short streams", sse(*[chunk("!", reply_id=str(n)) for n in range(9)])),
    ]
)
