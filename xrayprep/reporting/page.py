"""Putting the report together.

Every list on the page has a fixed limit, which is what keeps it under 10 MB.
"""

from __future__ import annotations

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
from xrayprep.reporting.findings import group_findings, ration_pictures
from xrayprep.reporting.gallery import Seen, class_samples
from xrayprep.reporting.names import Paths
from xrayprep.reporting.sampling import MOST_IMAGES, MOST_PER_CLASS, Spot, Views, choose_defects
from xrayprep.reporting.statistics import Stats, count
from xrayprep.reporting.templating import template
from xrayprep.store.files import BLANK_SEAL

_CLASSES_LISTED = 200
_CLASSES_SAMPLED = 40


@dataclass(frozen=True)
class Before:
    """What a prepared dataset was made from.

    Attributes:
        dataset: The input images, in their new splits, and the findings met in reading them.
        outputs: By an input's path and label path, its unmoved image in the output. That has
            the same defects in the same order.
    """

    dataset: Dataset
    outputs: dict[tuple[Path, Path | None], Sample]

    def after(self, spot: Spot) -> Spot:
        """Return the same defect in the output."""
        return spot._replace(sample=self.outputs[spot.sample.path, spot.sample.label_path])


def render_page(
    dataset: Dataset,
    stats: Stats,
    findings: Sequence[Finding],
    runner: Runner,
    *,
    seed: int = 0,
    before: Before | None = None,
) -> bytes:
    """Return the page, ready for `write_sealed`.

    Args:
        dataset: What it is about.
        stats: That dataset's figures.
        findings: Its validation's findings.
        runner: The workers that decode the sampled images.
        seed: Decides the sample.
        before: The input to compare it with, if it was prepared.
    """
    first = before.dataset if before else dataset
    ranked = sorted(dataset.classes, key=lambda name: -stats.classes[name])
    sampled = [name for name in ranked[:_CLASSES_SAMPLED] if stats.classes[name]]
    chosen = choose_defects(first.samples, sampled, seed)
    tracks = [(spot, before.after(spot)) if before else (spot,) for spot in chosen]
    groups = group_findings(findings, dataset)
    input_groups = group_findings(first.findings, first) if before else []
    illustrations = ration_pictures([*groups, *input_groups])
    views = Views([*(s for track in tracks for s in track), *illustrations], first.encoding, runner)

    paths = Paths(first)
    seen: dict[str, list[Seen]] = {name: [] for name in sampled}
    for track in tracks:
        found = tuple(filter(None, map(views.get, track)))
        if len(found) == len(track) and (defect := track[0].defect):
            name = paths.name(track[0].sample.path)
            seen[defect.label].append(Seen(name, defect.xywh[2:], found))
    page = template("page.html").render(
        seal=BLANK_SEAL,
        version=__version__,
        stats=stats,
        earlier=count(first) if before else None,
        severities=Counter(item.severity for item in findings),
        classes=ranked[:_CLASSES_LISTED],
        colours={
            name: "#{:02x}{:02x}{:02x}".format(*class_colour(index))
            for index, name in enumerate(dataset.classes)
        },
        samples=class_samples(seen),
        sampling={
            "seed": seed,
            "defects": len(chosen),
            "images": len({spot.sample.path for spot in chosen}),
            "measured": sum(bool(each.ratios) for defects in seen.values() for each in defects),
            "classes": len(sampled),
            "classes_left_out": sum(map(bool, stats.classes.values())) - len(sampled),
            "most_images": MOST_IMAGES,
            "most_per_class": MOST_PER_CLASS,
        },
        groups=groups,
        input_groups=input_groups,
        views=views,
        ratio_ticks=charts.ratio_ticks(),
        **(_shape_charts([first, dataset] if before else [dataset]) if stats.annotations else {}),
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
