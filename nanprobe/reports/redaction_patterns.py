"""What private things look like.

The text is a stranger's, so no pattern may take more than linear time: each repeat is bounded,
starts only at the edge of a word, or cannot fail once it has begun. A group named `kept` stays.
"""

import re


def _name(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(?<![a-z])(?:{words})(?![a-z])")


# The names of variables, and of keys in a record's environment.
SECRET_NAME = _name(
    "(?:api|access|secret)?_?keys?|token|secrets?|passw(?:or)?d|pass|pat|credentials?|auth|"
    "authorization|cookie"
)
HOST_NAME = _name("host(?!_id)|hostname|node_?name|pod_name|fqdn|master_addr|ip")
PRIVATE_NAME = _name("user|username|home|cwd|path|argv|command|env|environ|prompts?|(?:input_)?ids")
# A container is often named for its job. That identifies nobody, and a report needs these words.
ORDINARY = re.compile(
    "(?i).{0,2}|localhost|nanprobe|vllm|torch|python|triton|cuda|cpu|gpu|model|target|draft|"
    "prefill|decode|attention|moe|logits|sampler|output|input|cache|rank|layer|server|serving|"
    "worker|engine|true|false|none"
)

REST_OF_PATH = r"[^\s'\"),;]*"
_WORD_START = r"(?<![A-Za-z0-9])"
_TOP_DOMAINS = (
    "com|net|org|edu|gov|io|ai|co|dev|app|cloud|tech|internal|intranet|local|localdomain|lan|corp|"
    "svc|cluster|example|test|invalid|cn|jp|kr|in|sg|au|ca|us|uk|eu|de|fr|nl|ch|se|ru|br"
)
_HEX = "[0-9a-f]{1,4}"
_RULES = {
    "secret": [
        rf"{_WORD_START}(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|nvapi-|AKIA|ASIA|AIza)"
        r"(?:[A-Za-z0-9]{16,}|(?=[\w-]{0,40}[A-Z\d])[\w-]{12,})",
        rf"{_WORD_START}eyJ[\w-]{{8,}}[\w.-]*",  # a JSON Web Token
        r"(?i)(?P<kept>\bbearer[ -])[\w.~+/=-]{6,}",
        r"(?i)(?P<kept>(?:key|token|secret|password|passwd)['\"]?(?:=|: ?)['\"]?)[^\s'\"<&,;)]{4,}",
    ],
    "host": [
        rf"(?i){_WORD_START}[a-z][a-z0-9+]{{1,15}}://[^\s'\"<>)]+",
        r"(?<![\w.+-])[\w.+-]{1,64}@\w[\w.-]*",
        r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)(?::\d+)?",
        rf"{_WORD_START}ip(?:-\d{{1,3}}){{4}}(?:\.[\w-]+)*",
        rf"(?i)(?<![\w:])(?:{_HEX}:){{1,7}}(?:(?::{_HEX}){{1,7}}|(?:{_HEX}:){{6}}{_HEX})(?![\w:])",
        rf"(?i)(?<![\w.-])(?:[\w-]{{1,100}}\.){{1,8}}(?:{_TOP_DOMAINS})(?!\.?\w)(?::\d+)?",
        r"(?i)(?<![\w.-])[a-z][\w.-]{0,100}:\d{4,5}(?!\w)",
        r"(?i)(?P<kept>\b(?:host|hostname|node)(?:=|: ?)['\"]?)\w[\w.-]*",
        r"(?i)(?P<kept>\b(?:host|hostname|node) ['\"]?)(?=[\w.]{0,60}[\d-])[a-z][\w.-]*",
    ],
    "path": [
        # A person's folder may have spaces in its name.
        r"(?i)(?:[a-z]:)?[/\\](?:home|users)[/\\](?:[\w .-]{1,60}[/\\])?" + REST_OF_PATH,
        r"(?<![\w<>/)])(?:~\w{0,32}/|/[\w.-]{1,255}/|/root\b)" + REST_OF_PATH,
        rf"{_WORD_START}[A-Za-z]:\\" + REST_OF_PATH,
    ],
    "text": [r"(?i)(?P<kept>\b(?:prompts?|content|text)['\"]?(?:=|: ?))[^<\s].*"],
    "numbers": [
        r"(?i)(?P<kept>(?:\btoken|(?:token|input)[ _]?ids?)[ =:\[(]{1,3})[1-9]\d*(?:, ?\d+)*"
    ],
}
RULES = [(kind, re.compile(rule)) for kind, rules in _RULES.items() for rule in rules]

# A list of whole numbers may be token ids, unless the sentence is about a tensor's layout.
NUMBERS = re.compile(r"\[\d{1,9}(?:, ?\d{1,9})++(?:, ?\.\.\.)?\]?")
GEOMETRY = re.compile("shape|stride")
QUOTED = re.compile(r"(?<!\w)(['\"])(?=[^'\"\s]{0,200} )[^'\"]{1,2000}\1(?!\w)")
# What stands just before an exception's own text.
EXCEPTION = re.compile(
    r"(?:Error|Exception)(?:: |\()|(?:expects|failed|raised) \((?!\w{0,40}Error)"
)
HARMLESS = re.compile(
    r"(?:'\w{1,80}' object|(?:module|type object) '[\w.]{1,200}') has no attribute '\w{1,80}'"
    r"|No module named '[\w.]{1,200}'|cannot import name '\w{1,80}' from '[\w.]{1,200}'"
)
