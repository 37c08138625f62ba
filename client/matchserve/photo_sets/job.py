"""The whole of `matchserve pairs`: a request goes in, and a summary comes out. `run.py` has the stages."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from matchserve.errors import InputError
from matchserve.files import replacing
from matchserve.matcher import Matcher
from matchserve.photo_sets.formats import Format
from matchserve.photo_sets.inputs.gathering import gather_photos
from matchserve.photo_sets.inputs.imported import read_features
from matchserve.photo_sets.inputs.photo_set import PhotoSet
from matchserve.photo_sets.model import ServedModel
from matchserve.photo_sets.output.folder import OutputFolder, file_digest, open_output
from matchserve.photo_sets.output.migration import migrate_version_1
from matchserve.photo_sets.output.overwriting import GRAPH, OverwritePlan, Video
from matchserve.photo_sets.pairing.chooser import PairChooser
from matchserve.photo_sets.pairing.orders import LARGEST_BLOCK, NamePair
from matchserve.photo_sets.progress import Progress, some_of
from matchserve.photo_sets.report.summary import Summary
from matchserve.photo_sets.request import PairsRequest
from matchserve.photo_sets.run import SetRun
from matchserve.plot import plot_format
from matchserve.results import Features

# This starts a server if need be, and gives a client with the name of the model to ask for.
Connect = Callable[[], AbstractContextManager[tuple[Matcher, str | None]]]


def match_photo_set(request: PairsRequest, connect: Connect, progress: Progress) -> Summary:
    """Whatever can be found wrong without a server is found before `connect` is called or the folder is made."""
    source, every, form = request.source, request.every or 1, _format(request)
    if isinstance(request.plot, Path):
        plot_format(request.plot)
    if request.plot and not form.can_verify:
        raise InputError("--plot draws the verified pairs, which needs OpenCV; run `pip install '.[opencv]'`")
    features_file = form.features_file(request)
    imported = read_features(features_file) if features_file else {}

    def choose(frames: list[str] | None) -> tuple[PhotoSet, PairChooser]:
        # The photos of a database that is added to belong to the set, wherever their files are.
        also = list(imported) if features_file and not request.features else []
        photo_set, listed = gather_photos(request, frames, also, progress)
        form.check(photo_set.names)
        if features_file:
            _report_import(features_file, imported, photo_set, progress)
        return photo_set, PairChooser(request, photo_set, listed, progress)

    chosen, video = None, None
    if source.is_dir():
        chosen = choose(None)
    else:
        from matchserve.photo_sets.inputs.video import open_video, save_frames

        open_video(source).release()
        video = Video(file_digest(source), every)

    with open_output(request.out) as output:
        migrate_version_1(output, progress)
        plan = OverwritePlan(output, form, progress, video, overwrite=request.overwrite)
        plan.require_free(chosen and chosen[0], _pairs_of(*chosen) if chosen else ())
        with connect() as (client, name):
            model = ServedModel(client, name, request, output, progress)
            plan.require_unmixed(model.plain_name, model.fingerprint, model.recorded)
            start = time.perf_counter()
            try:
                if chosen is None:
                    plan.clear()
                    chosen = choose(save_frames(source, every, output, progress))
                summary = SetRun(request, model, plan, *chosen, imported, progress).complete(features_file)
            except (KeyboardInterrupt, ConnectionError, TimeoutError):
                progress.note("\nStopped. What is done is kept, and the same command goes on from there")
                raise
            finally:
                if output.backup:
                    progress.note(f"Earlier files are kept in {output.backup}")
            summary.seconds = time.perf_counter() - start
        if request.plot:
            _plot(summary, request.plot, output)
    return summary


def _format(request: PairsRequest) -> Format:
    if request.format == "colmap":
        from matchserve.photo_sets.formats.colmap import Colmap
        from matchserve.photo_sets.formats.colmap_cameras import CameraRules

        mode = "auto" if request.source.is_dir() else "single"
        return Colmap(CameraRules(**{"camera_mode": mode, **request.cameras}))
    if request.format == "hloc":
        from matchserve.photo_sets.formats.hloc import Hloc

        return Hloc()
    from matchserve.photo_sets.formats.npz import Npz

    return Npz()


def _pairs_of(photo_set: PhotoSet, chooser: PairChooser) -> Iterator[NamePair]:
    yield from chooser.pairing()(photo_set.names, LARGEST_BLOCK)


def _report_import(file: Path, imported: Mapping[str, Features], photo_set: PhotoSet, progress: Progress) -> None:
    missing = [name for name in photo_set.names if name not in imported]
    if len(missing) == len(photo_set.names):
        example = (
            f"it has {name}, where the folder has {missing[0]}"
            if (name := next(iter(imported), None))
            else "it is empty"
        )
        raise InputError(
            f"{file} has none of the photos in {photo_set.folder}: {example}; give the folder that its names start from"
        )
    taken = f"Taking the features of {len(photo_set.names) - len(missing)} photos from {file}"
    progress.note(taken + f", and extracting those of {some_of(missing)}" * bool(missing))


def _plot(summary: Summary, path: Path | bool, output: OutputFolder) -> None:
    from matchserve.photo_sets.report.graph import draw_graph

    if isinstance(path, Path):
        with replacing(path) as file:
            file.write(draw_graph(summary, plot_format(path)))
    else:
        output.write(GRAPH, draw_graph(summary, plot_format(GRAPH)))
