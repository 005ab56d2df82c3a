"""Groups incidents by site and cause, and finds what sets each group's hits apart."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from nanprobe.incident.ranks import Event, merge_ranks
from nanprobe.incident.record import Record
from nanprobe.incident.store import Incident
from nanprobe.incident.workers import Worker
from nanprobe.triage.fleet import WorkerRun, gather_fleet
from nanprobe.triage.hits import Hit, ServerStarts, hits_of, is_storm
from nanprobe.triage.places import Places
from nanprobe.triage.statistics import FALSE_ALARM_RATE, MIN_CASES, Pattern, Search
from nanprobe.triage.traffic import search_traffic
from nanprobe.triage.uptime import search_uptime

_LAYER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass
class Group:
    site: str  # with * for a layer's number
    events: list[Event]  # oldest first
    hits: list[Hit]  # those whose details were kept
    searches: list[Search]
    patterns: list[Pattern]

    @property
    def record(self) -> Record:
        return self.events[0].origin.record

    @property
    def count(self) -> int:
        """Count all hits, including the repeats of which only the number is known."""
        repeats = (event.origin.record.repeats for event in self.events)
        return len(self.hits) + sum(max(each.count - len(each.recent), 0) for each in repeats)

    @property
    def reads(self) -> int:
        """Count the later hits that only read KV blocks which these faults spoilt."""
        readers = (reader.origin.record for event in self.events for reader in event.readers)
        return sum(1 + each.repeats.count for each in readers)

    @property
    def workers(self) -> list[WorkerRun]:
        return list({life.id: life for hit in self.hits for life in hit.lives}.values())

    @property
    def spoilt_workers(self) -> int:
        """Count the workers that served fewer healthy requests than hits, since their first hit."""
        last = {hit.life.id: hit for hit in self.hits}.values()
        return sum(
            hit.record.repeats.count >= MIN_CASES
            and (hit.life.heartbeat or 0) >= hit.time
            and is_storm(hit.record, hit.life)
            for hit in last
        )


@dataclass(frozen=True)
class Triage:
    groups: list[Group]  # the most widespread first
    workers: int


def triage(incidents: Sequence[Incident], heartbeats: Iterable[Worker]) -> Triage:
    fleet = gather_fleet((incident.record for incident in incidents), heartbeats)
    alike = defaultdict(list)
    for event in merge_ranks(each for each in incidents if each.record.is_served_fault):
        if event.writer:  # it is counted under that
            continue
        record, origin = event.origin.record, event.origin.record.origin
        site = _LAYER.sub("*", origin.site)
        alike[site, origin.kind, origin.backend, origin.model, record.cause].append(event)
    places = Places(fleet.values())
    groups = []
    for (site, *_), events in alike.items():
        hits = hits_of(events, fleet)
        launches = ServerStarts(hits)
        searches = [*search_traffic(hits), *places.search(launches.firsts)]
        searches.append(search_uptime(launches, fleet.values()))
        groups.append(Group(site, events, hits, searches, []))
    tests = sum(search.state == "tested" for group in groups for search in group.searches)
    for group in groups:
        group.patterns += _significant(group.searches, tests)
    return Triage(
        sorted(groups, key=lambda g: (g.record.by_request, -len(g.events), -g.count)), len(fleet)
    )


def _significant(searches: Iterable[Search], tests: int) -> Iterator[Pattern]:
    """Keep the patterns that survive Bonferroni's correction for the number of tests."""
    for search in searches:
        for pattern in search.candidates:
            if pattern.p_value * tests < FALSE_ALARM_RATE:
                yield replace(pattern, p_value=pattern.p_value * tests)
