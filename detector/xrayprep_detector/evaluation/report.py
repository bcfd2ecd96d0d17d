"""Writing an evaluation or a comparison into a folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from xrayprep.formats import absolute
from xrayprep.store import RunOptions, write_results
from xrayprep.text import StrPath, ascii_json
from xrayprep_detector.evaluation import plots
from xrayprep_detector.evaluation.assessment import Assessment
from xrayprep_detector.evaluation.gallery import gallery_page
from xrayprep_detector.evaluation.result import Comparison, Evaluation
from xrayprep_detector.evaluation.scored_set import ScoredSet


def write_report(
    output: StrPath,
    result: Evaluation | Comparison,
    scored: ScoredSet,
    assessments: Sequence[Assessment],
    models: Sequence[Path],
    run: RunOptions,
) -> None:
    """Write the figures, the gallery and each model's plots, replacing no image and no model."""
    files = {
        "evaluation.json": ascii_json(result, indent=2),
        "gallery.html": gallery_page(result, scored, assessments, run.runner_for(scored.samples)),
    }
    prefixes = ["first_", "second_"] if isinstance(result, Comparison) else [""]
    for prefix, each in zip(prefixes, assessments, strict=True):
        files[f"{prefix}precision_recall.png"] = plots.precision_recall(each.result, each.curves)
        files[f"{prefix}confusion.png"] = plots.confusion_matrix(each.result)
        files[f"{prefix}operating.png"] = plots.operating_curves(each.result)
    inputs = [*(each.path for each in scored.dataset), *map(absolute, models)]
    write_results(output, files, inputs, run)
