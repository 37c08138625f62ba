"""Score a model on pairs with known cameras: pose AUC, precision and matching score."""

import argparse
import json

from matchserve_cli import serving
from matchserve_cli.common import count, require_none_skipped, user_path
from matchserve_cli.pairs import connector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="IMAGE_DIR", help="the folder that the names start from")
    parser.add_argument(
        "--pairs",
        type=user_path,
        required=True,
        metavar="FILE",
        help="SuperGlue's 38 fields on each line: name0 name1 rot0 rot1 K0 K1 T_0to1",
    )
    parser.add_argument(
        "--rotation", choices=["auto", "none"], default="none", help="auto tries turns of a weak pair (default: none)"
    )
    serving.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the figures, and each pair's, as JSON")
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")
    serving.add_client_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from matchserve.photo_sets.evaluation.scoring import evaluate, read_ground_truth
    from matchserve.photo_sets.progress import Progress

    settings, progress = serving.checked_settings(options), Progress(bars=not options.no_progress)
    connect, pairs = connector(options), read_ground_truth(options.pairs, options.folder, progress)
    with connect() as (client, model):
        report = evaluate(client, model, settings, options.folder, pairs, progress, rotation=options.rotation)

    if options.json:
        print(json.dumps(report))
    else:
        totals = f"{count(report['matches'], 'match', 'matches')} in {count(report['pairs'], 'pair')}"
        print(f"{report['model']} ({report['computed_by']}), {totals}")
        figures = {f"Pose AUC@{degrees}": area for degrees, area in report["auc"].items()}
        figures |= {"Precision": report["precision"], "Matching score": report["matching_score"]}
        for name, figure in figures.items():
            print(f"{name:<15}{figure:6.2f}")
    require_none_skipped(progress.skipped)
