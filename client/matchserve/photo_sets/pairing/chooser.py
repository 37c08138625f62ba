"""Combines the ways of choosing pairs that the user asked for."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from matchserve.errors import InputError
from matchserve.photo_sets.inputs.headers import read_header
from matchserve.photo_sets.inputs.name_order import in_natural_order
from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.pairing import orders
from matchserve.photo_sets.pairing.groups import connected_groups, partners_of_partners
from matchserve.photo_sets.pairing.neighbours import NeighbourIndex
from matchserve.photo_sets.pairing.orders import NamePair, Pairing
from matchserve.photo_sets.progress import Progress, some_of
from matchserve.photo_sets.request import PairsRequest

# Each photo's likeliest partner comes first.
Partners = dict[str, list[str]]

# `--exhaustive` ranks no pairs, so turns are tried on this many next in name, and then on this many similar photos.
NEXT_IN_NAME, SIMILAR_FOR_TURNS = 2, 10
MOST_GPS_BRIDGING_ROUNDS = 20
# A mapper places a photo by points that two others have seen. With fewer good pairs, a survey's photo lacks some of
# those along its strip and on the strips beside it, and may well be left out.
FEW_GOOD_PAIRS = 6


class PairChooser:
    """`listed` are the pairs of the pairs file. Call `use` once it is known which photos can be read."""

    def __init__(
        self, request: PairsRequest, photo_set: PhotoSet, listed: Sequence[NamePair], progress: Progress
    ) -> None:
        self._request, self._queries = request, photo_set.queries
        self._listed = [pair for pair in listed if self._is_allowed(pair)]
        if len(self._listed) < len(listed):
            progress.note(
                f"Leaving out the {len(listed) - len(self._listed)} listed pairs that are not of a query and the set"
            )
        self._places = {}
        for name in photo_set.names if request.nearby else ():
            if (header := read_header(photo_set.path(name))) and header.latitude_and_longitude:
                self._places[name] = header.latitude_and_longitude
        if request.nearby:
            self._report_missing_gps(photo_set.names, progress)
        self.use(photo_set.names, None)

    def _report_missing_gps(self, names: Sequence[str], progress: Progress) -> None:
        if self._places.keys() <= self._queries.keys() and len(self._request.ways) == 1:
            raise InputError(
                f"no photo in {self._request.source} has a GPS position in its EXIF, which --nearby goes by; "
                f"use --similar {self._request.nearby}"
            )
        if missing := [name for name in names if name not in self._places]:
            progress.note(f"No GPS position, so paired with the most similar photos instead: {some_of(missing)}")

    def use(self, names: Sequence[str], similarity: Callable[[], NeighbourIndex] | None) -> None:
        """Choose among these photos. Without `similarity`, the pairs that need it are left out."""
        self._names, self._similarity = names, similarity
        self._set = dict.fromkeys(name for name in names if name not in self._queries)
        self._asking = [name for name in names if name in self._queries] if self._queries else names
        self._neighbours: list[Partners] | None = None

    def pairing(self) -> Pairing:
        request = self._request
        pairings = [orders.listed(self._listed)] if request.pairs else []
        if request.exhaustive:
            return orders.union([*pairings, orders.against(self._queries) if self._queries else orders.exhaustive])
        if self._queries:
            pairs = chain.from_iterable(map(_pairs_of, [self._queries_in_sequence(), *self._own_neighbours()]))
            # hloc's localiser, like a person, expects the query first.
            return orders.union([*pairings, orders.listed(pairs)])
        if request.sequential:
            pairings += [orders.sequential(request.sequential), orders.in_blocks(orders.rig_pairs(self._names))]
        if request.nearby or request.similar:
            pairs = chain.from_iterable(map(_pairs_of, self._own_neighbours()))
            pairings.append(orders.in_blocks(chain(pairs, self._gps_bridges())))
        return orders.union(pairings)

    def further_pairs(self, good: Sequence[NamePair], tried: Callable[[], Iterable[NamePair]]) -> list[NamePair]:
        """For `--similar`: between the groups that the `good` pairs leave apart, and round photos that have few."""
        count = self._request.similar
        if not (count and self._similarity) or self._request.exhaustive or self._queries:
            return []
        index, groups = self._similarity(), connected_groups(self._names, good)
        pairs = index.bridges(groups, tried(), count) if len(groups) > 1 else []
        for name, others in partners_of_partners(good, tried(), min(FEW_GOOD_PAIRS, count)).items():
            pairs += _pairs_of(index.nearest([name], others, count))
        return list(orders.in_blocks(pairs)(self._names, len(self._names)))

    def likely_pairs(self, unsettled: Sequence[str], *, thorough: bool) -> Partners:
        """The partners on which to try each photo's turns. With queries, the set's own pairs count too."""
        request, place = self._request, {name: index for index, name in enumerate(self._names)}
        rankings: list[Partners] = []
        if not request.exhaustive:
            rankings += self._own_neighbours()
            rankings += self._neighbours_of([name for name in unsettled if self._queries and name in self._set])
        elif (thorough or self._queries) and self._similarity:
            rankings.append(self._similarity().nearest(unsettled, self._set, SIMILAR_FOR_TURNS))
        # Over fields, the photos that look most alike are often not those that overlap.
        asks_names = request.exhaustive or (thorough and request.similar > 0)
        in_time = min(request.sequential, SIMILAR_FOR_TURNS) or NEXT_IN_NAME * asks_names
        by_name = [
            *self._listed,
            *orders.sequential(in_time)(list(self._set), 0),
            *_pairs_of(self._queries_in_sequence()),
        ]
        ranked = defaultdict[str, list[str]](list)
        usable = (pair for pair in by_name if pair[0] != pair[1] and pair[0] in place and pair[1] in place)
        rig = orders.rig_pairs(self._names) if in_time else []
        for first, second in [*sorted(usable, key=lambda pair: abs(place[pair[0]] - place[pair[1]])), *rig]:
            ranked[first].append(second)
            ranked[second].append(first)
        rankings.append(ranked)
        ranks = ((name, zip_longest(*(ranking.get(name, ()) for ranking in rankings))) for name in unsettled)
        return {name: list(dict.fromkeys(filter(None, chain.from_iterable(rows)))) for name, rows in ranks}

    def _is_allowed(self, pair: NamePair) -> bool:
        return not self._queries or (pair[0] in self._queries) != (pair[1] in self._queries)

    def _own_neighbours(self) -> list[Partners]:
        if self._neighbours is None:
            self._neighbours = self._neighbours_of(self._asking)
        return self._neighbours

    def _neighbours_of(self, asking: Sequence[str]) -> list[Partners]:
        nearby, similar = self._request.nearby, self._request.similar
        by_place = NeighbourIndex.of_places(self._places).nearest(asking, self._set, nearby) if nearby else {}
        lost = {name for name in asking if nearby and not by_place.get(name)}
        by_look: Partners = {}
        if self._similarity and (wanted := [name for name in asking if similar or name in lost]):
            found = self._similarity().nearest(wanted, self._set, max(nearby, similar))
            by_look = {name: others if name in lost else others[:similar] for name, others in found.items()}
        return [by_place, by_look]

    def _gps_bridges(self) -> list[NamePair]:
        """More photos from one spot than `--nearby` takes, or a gap between strips, would leave islands."""
        pairs, bridges = list(_pairs_of(self._own_neighbours()[0])), list[NamePair]()
        index = NeighbourIndex.of_places({name: self._places[name] for name in self._names if name in self._places})
        for _ in range(MOST_GPS_BRIDGING_ROUNDS):
            if len(groups := connected_groups(index.names, pairs + bridges)) <= 1:
                break
            bridges += index.bridges(groups, (), self._request.nearby)
        return bridges

    def _queries_in_sequence(self) -> Partners:
        """A query takes its place in the set by its file's name, and has `--sequential` partners on either side."""
        if not (self._queries and (count := self._request.sequential)):
            return {}
        by_file = {f"{posixpath.basename(name)}/{name}": name for name in self._names}
        ordered = [by_file[key] for key in in_natural_order(list(by_file))]
        members, passed, partners = [name for name in ordered if name in self._set], 0, {}
        for name in ordered:
            if name in self._set:
                passed += 1
            else:
                partners[name] = members[max(0, passed - count) : passed + count]
        return partners


def _pairs_of(partners: Partners) -> Iterator[NamePair]:
    return ((name, other) for name, others in partners.items() for other in others)
