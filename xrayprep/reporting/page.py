"""Putting the report together.

Every list on the page has a fixed limit, which is what keeps it under 10 MB.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xrayprep._version import __version__
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.drawing import class_colour
from xrayprep.findings import Finding
from xrayprep.parallel.runner import Runner
from xrayprep.reporting import charts
from xrayprep.reporting.findings import group_findings, limit_pictures
from xrayprep.reporting.gallery import SampledDefect, class_samples
from xrayprep.reporting.names import Paths
from xrayprep.reporting.parts import parts_by_split
from xrayprep.reporting.sampling import MAX_IMAGES, MAX_PER_CLASS, Roi, choose_defects, crop_all
from xrayprep.reporting.statistics import Stats, count
from xrayprep.reporting.templating import template
from xrayprep.store.files import BLANK_SEAL

_CLASSES_LISTED = 200
_CLASSES_SAMPLED = 40
_PARTS_LISTED = 1000


@dataclass(frozen=True)
class PreparedFrom:
    """What a prepared dataset was made from.

    Attributes:
        dataset: The input images, in their new splits, and the findings met in reading them.
        outputs: By an input's path and label path, its unmoved image in the output. That has
            the same defects in the same order.
        whole: The output holds nothing from earlier batches, so their counts compare.
    """

    dataset: Dataset
    outputs: dict[tuple[Path, Path | None], Sample]
    whole: bool

    def after(self, roi: Roi) -> Roi:
        """Return the same defect in the output."""
        return roi._replace(sample=self.outputs[roi.sample.path, roi.sample.label_path])


def render_page(
    dataset: Dataset,
    stats: Stats,
    findings: Sequence[Finding],
    runner: Runner,
    *,
    seed: int = 0,
    group_by: str | None = None,
    before: PreparedFrom | None = None,
) -> bytes:
    """Return the page, ready for `write_sealed`.

    Args:
        dataset: What it is about.
        stats: That dataset's figures.
        findings: Its validation's findings.
        runner: The workers that decode the sampled images.
        seed: Decides the sample.
        group_by: How the validation told the parts, if not by default.
        before: The input to compare it with, if it was prepared.
    """
    stages = [before.dataset, dataset] if before else [dataset]
    first, whole = stages[0], bool(before and before.whole)
    ranked = sorted(dataset.classes, key=lambda name: -stats.classes[name])
    sampled = [name for name in ranked[:_CLASSES_SAMPLED] if stats.classes[name]]
    chosen = choose_defects(first.samples, sampled, seed)
    tracks = [(roi, before.after(roi)) if before else (roi,) for roi in chosen]
    groups = group_findings(findings, stages)
    input_groups = group_findings(first.findings, [first]) if before else []
    illustrations = limit_pictures([*groups, *input_groups])
    crops = crop_all(itertools.chain(*tracks, illustrations), first.encoding, runner)

    paths = Paths(first)
    by_class: dict[str, list[SampledDefect]] = {name: [] for name in sampled}
    for track in tracks:
        if all(roi.key in crops for roi in track) and (defect := track[0].defect):
            name, own = paths.name(track[0].sample.path), tuple(crops[roi.key] for roi in track)
            by_class[defect.label].append(SampledDefect(name, defect.xywh[2:], own))
    page = template("page.html").render(
        seal=BLANK_SEAL,
        version=__version__,
        stats=stats,
        prepared=bool(before),
        earlier=count(first) if whole else None,
        severities=Counter(item.severity for item in findings),
        split_parts=parts_by_split(dataset, group_by),
        parts_listed=_PARTS_LISTED,
        classes=ranked[:_CLASSES_LISTED],
        colours={
            name: "#{:02x}{:02x}{:02x}".format(*class_colour(index))
            for index, name in enumerate(dataset.classes)
        },
        samples=class_samples(by_class),
        sampling={
            "seed": seed,
            "defects": len(chosen),
            "of": sum(len(sample.defects) for sample in first),
            "images": len({roi.sample.path for roi in chosen}),
            "measured": sum(bool(each.ratios) for defects in by_class.values() for each in defects),
            "classes": len(sampled),
            "classes_left_out": sum(map(bool, stats.classes.values())) - len(sampled),
            "max_images": MAX_IMAGES,
            "max_per_class": MAX_PER_CLASS,
        },
        groups=groups,
        input_groups=input_groups,
        crops=crops,
        ratio_ticks=charts.ratio_ticks(),
        **(_shape_charts(stages if whole else [dataset]) if stats.annotations else {}),
    )
    return page.encode()


def _shape_charts(stages: Sequence[Dataset]) -> dict[str, object]:
    boxes = [charts.box_shapes(stage) for stage in stages]
    [(aspect, _)] = Counter(s.width / s.height for s in stages[0].samples).most_common(1)
    return {
        "sizes": charts.size_histogram(boxes),
        "aspects": charts.aspect_histogram(boxes),
        "positions": charts.position_maps(boxes, aspect),
    }
