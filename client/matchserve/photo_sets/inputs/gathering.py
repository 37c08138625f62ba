"""Puts a run's photos together from its folder or video, its pairs file, its queries and its masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from matchserve.errors import InputError
from matchserve.photo_sets.inputs.folder import find_photos, find_queries
from matchserve.photo_sets.inputs.frames import FRAMES
from matchserve.photo_sets.inputs.masks import find_masks, without_masks
from matchserve.photo_sets.inputs.name_order import in_natural_order
from matchserve.photo_sets.inputs.pairs_file import read_pairs, turns_by_photo
from matchserve.photo_sets.inputs.photo_set import Orientation, PhotoSet
from matchserve.photo_sets.output.overwriting import GRAPH
from matchserve.photo_sets.pairing.orders import NamePair
from matchserve.photo_sets.progress import Progress
from matchserve.photo_sets.request import PairsRequest


def gather_photos(
    request: PairsRequest, frames: list[str] | None, also: Sequence[str], progress: Progress
) -> tuple[PhotoSet, list[NamePair]]:
    """The photos, and the pairs that the pairs file lists. The photos of `also` belong to the set without a file."""
    folder = request.source if frames is None else request.out / FRAMES
    no_photos = [path for path in (request.masks, request.plot, request.out / GRAPH) if isinstance(path, Path)]
    queries = find_queries(request.queries, folder, progress, no_photos) if request.queries else {}
    has_masks_among = bool(request.masks and request.masks.resolve() == folder.resolve())
    if has_masks_among:
        queries = {name: queries[name] for name in without_masks(queries)}

    names, pairs, rots = list[str](), list[NamePair](), dict[str, int]()
    if list(request.ways) != ["pairs"]:
        no_photos += filter(None, [request.queries])
        names = frames or find_photos(folder, progress, no_photos, fewest=1 if queries or also else 2)
        if has_masks_among:
            names = without_masks(names)
        if clash := queries.keys() & names:
            raise InputError(f"the query {min(clash)} has the name of a photo in {folder}; rename {request.queries}")
        names = in_natural_order(list({*names, *also})) if also else names
    if request.pairs:
        # A list may name a query as the results will, or by its path from its own folder.
        spellings = {path.relative_to(request.queries or "").as_posix(): name for name, path in queries.items()}
        spellings |= {path.absolute().as_posix(): name for name, path in queries.items()}
        listed = read_pairs(request.pairs, folder, progress, spellings | {name: name for name in [*queries, *also]})
        pairs, rots = [pair.names for pair in listed], turns_by_photo(listed, request.pairs)
        names += (name for pair in pairs for name in pair)
        if list(request.ways) == ["pairs"]:
            queries = {name: queries[name] for name in names if name in queries}
        if request.queries and not queries:
            raise InputError(f"{request.pairs} names no photo in {request.queries}; list each query with its partners")

    names = [*dict.fromkeys(name for name in names if name not in queries), *queries]
    photo_set = PhotoSet(folder, names, queries, {name: Orientation(rot) for name, rot in rots.items()})
    if request.masks:
        photo_set = replace(photo_set, masks=find_masks(request.masks, photo_set, progress))
    return photo_set, pairs
