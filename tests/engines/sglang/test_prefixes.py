"""Names for KV slots that only the tokens decide."""

from array import array
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from nanprobe.engines.sglang.prefixes import Prefixes

TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=12)


def request(prompt, reply=(), **others):
    return SimpleNamespace(origin_input_ids=array("q", prompt), output_ids=[*reply], **others)


@given(TOKENS, TOKENS, st.integers(0, 12))
def test_two_requests_share_as_many_names_as_the_radix_cache_would_slots(one, other, cut):
    common = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    names = Prefixes(request(one[:cut], one[cut:])).names(range(20))
    shared = names & Prefixes(request(other)).names(range(20))
    assert len(names) == len(one)
    assert len(shared) == (min(len(one), len(other)) if common is None else common)


@given(TOKENS, st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14)), max_size=5))
def test_a_name_does_not_depend_on_what_was_asked_before(tokens, spans):
    known = Prefixes(request(tokens[:3], tokens[3:]))
    for start, stop in map(sorted, spans):
        assert known.names(range(start, stop)) == Prefixes(request(tokens)).names(
            range(start, stop)
        )


def test_a_reply_is_followed_as_it_grows_and_a_salt_keeps_requests_apart():
    growing = Prefixes.of(first := request([1, 2]))
    assert growing.names(range(2, 3)) == set()
    first.output_ids.append(3)
    assert Prefixes.of(first).names(range(3)) == Prefixes(request([1, 2, 3])).names(range(3))
    assert not growing.names(range(3)) & Prefixes(request([1, 2], extra_key="a")).names(range(3))
