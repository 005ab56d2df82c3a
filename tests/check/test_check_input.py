"""Files as people save them, huge ones, and broken ones."""

import contextlib
import gc
import gzip
import io
import json
import random
import re
import tracemalloc

import pytest

from nanprobe.check import check, documents, lines
from nanprobe.errors import NanprobeError
from tests.check import samples
from tests.check.samples import BANGS, ID, LOG, chat, checked
from tests.helpers import GOLDEN, run_cli, run_python

HEADERS = "HTTP/1.1 200 OK\r\ndate: Wed, 04 Mar 2026 08:00:01 GMT\r\nserver: uvicorn\r\n\r\n"
SAVED = {
    "indented": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "big-endian": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "curl -i": lambda text: (HEADERS + text).encode(),
    "jq -C": lambda text: re.sub(r'"[^"]*"', "\x1b[0;32m\\g<0>\x1b[0m", text).encode(),
    "fenced": lambda text: f"I got this:\n```json\n{text}\n```\nAny idea?".encode(),
    "from a web page": lambda text: text.replace(" ", "\xa0").encode(),
    "indent lost": lambda text: re.sub(r"\n +", "\n", text).encode(),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    "one-line repr": lambda text: repr(json.loads(text)).encode(),
    "end missing": lambda text: text[:-30].encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_how_it_was_saved_changes_nothing(form):
    def result(text, finish):
        saved = SAVED[form](json.dumps(chat(text, finish), indent=2, ensure_ascii=False))
        return [(each.name, each.replies) for each in checked(saved).symptoms]

    assert result("好的" + "!" * 9, "length") == [("exclamation_run", [ID])]
    assert result(samples.GIBBERISH, "length") == [("gibberish", [ID])]
    assert result("好的" + "!" * 9, "stop") == []


def test_a_legacy_code_page_is_not_gibberish():
    text = (
        samples.SOUND_TEXTS["chinese with terms"] + "为什么模型通知学校只使用一台系统时要说谢谢" * 9
    )
    assert checked(text.encode("gbk")).numerical == "no"
    assert checked((text + BANGS).encode("gbk")).numerical == "yes"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (bytes(4096), "is not text"),
        (random.Random(0).randbytes(4096), "is not text"),
        (gzip.compress(b"!!!!!!!!", mtime=0), "unpack it"),
        ((GOLDEN / "snapshot.safetensors").read_bytes(), "nanprobe show"),
    ],
    ids=range(6),
)
def test_what_is_not_text_gets_exit_2(content, cause, tmp_path):
    (path := tmp_path / "a reply").write_bytes(content)
    result = run_cli("check", path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_wrong_path_gets_exit_2(tmp_path):
    (reply := tmp_path / "reply").write_text(BANGS)
    for arguments in ([tmp_path], [tmp_path / "gone"], [reply, "--incidents", tmp_path / "gone"]):
        result = run_cli("check", *arguments)
        assert result.exit_code == 2
        assert str(arguments[-1]) in result.stderr


def test_standard_input_needs_no_heavy_package():
    code = "from nanprobe.cli import main; main()"
    heavy = ("torch", "numpy", "h5py", "vllm")
    result = run_python(code, "check", "--json", without=heavy, input=json.dumps(chat(BANGS)))
    assert json.loads(result.stdout)["numerical"] == "yes", result.stderr


def test_a_value_too_big_to_hold_keeps_its_meaning(monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK", 256)
    monkeypatch.setattr(documents, "_MAX_HELD_CHARACTERS", 256)
    for length in range(150, 190):
        prose = 'He said, "yes".\n' * length
        [symptom] = checked(json.dumps(chat(prose + "!" * 9))).symptoms
        assert (symptom.replies, symptom.count) == ([ID], 1)
        sent = {"messages": [{"role": "user", "content": prose + BANGS}]}
        assert checked(json.dumps(sent)).numerical == "no"


class Repeated(io.RawIOBase):
    """A file that is never in memory. Each copy of `unit` has its number in place of #."""

    def __init__(self, unit, size):
        self._units = (unit.replace("#", str(n)).encode() for n in range(size // len(unit)))

    def read(self, size):
        block = bytearray()
        while len(block) < size and (unit := next(self._units, None)):
            block += unit
        return bytes(block)


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit",
    [
        f"{LOG}Generated response cmpl-#: output: '{BANGS * 20}', finish_reason: length\n",
        samples.sse(samples.chunk("word " * 200, reply_id="#")),
        json.dumps(chat("word " * 200, reply_id="#")) + ",",
        f'{{"a#": "{"x" * 1000}", "b": ',
        "!" * 1000,
    ],
    ids=["log", "streams that never end", "one line", "never closed", "one run"],
)
def test_memory_does_not_grow_with_the_file(unit, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK", 1 << 14)
    monkeypatch.setattr(documents, "_MAX_HELD_CHARACTERS", 1 << 14)

    def peak(size):
        gc.collect()  # also empties the free lists, which would hide some allocations
        tracemalloc.start()
        check(Repeated(unit, size), "it", [])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(2_000_000) < peak(800_000) + 400_000


@pytest.mark.slow
@pytest.mark.timeout(120)  # each takes under a second, and would take minutes if it were quadratic
def test_no_text_makes_a_pattern_backtrack():
    units = ['{"a":', "[", "A(", '"', "\\", " ", "!!!! ", "text: ", "\x1b[", "<unk", "a水", "0"]
    units += ["!!!!\na\n", 'File "', "a-", "[nan ", "<a><b>"]
    for unit in units:
        assert checked(f"text: '{'x' * 9}' {unit * (100_000 // len(unit))} end").numerical == "no"


def test_fuzzed_files_get_a_verdict_or_a_clear_error():
    draw = random.Random(0)
    texts = [*samples.RUNS.values(), *samples.SOUND.values(), *samples.POSSIBLE.values()]
    texts += [text for cases in samples.OTHER_SIGNS.values() for text in cases.values()]
    extras = [*"{}[]()\"',:=\\\n\r\x00", "null", "1e999", "9" * 400, "\\ud800", "[]", "{}", "²"]
    verdicts = set()
    for _ in range(1500):
        parts = re.findall(r'"\w+"|\w+|.', draw.choice(texts)[:1500], re.DOTALL)
        for _ in range(draw.randint(1, 6)):
            at = draw.randrange(len(parts) + 1)
            parts[at : at + draw.randint(0, 3)] = [draw.choice(draw.choice([extras, parts]))]
        with contextlib.suppress(NanprobeError):
            verdicts.add(checked("".join(parts)).numerical)
    assert verdicts == {"yes", "possible", "no"}
