"""What `evaluate` and `compare` return, and write as JSON."""

from __future__ import annotations

import msgspec

from xrayprep.dataset import BoxXYWH
from xrayprep.errors import counted
from xrayprep.findings import Finding
from xrayprep_detector.evaluation.intervals import Interval
from xrayprep_detector.evaluation.metrics import Scores
from xrayprep_detector.evaluation.operating import OperatingCurves, SizeRecall
from xrayprep_detector.evaluation.outlines import OutlineScores


class OnDefect(msgspec.Struct, frozen=True):
    """The figures as an inspector counts: an indication of any class on a defect is a hit.

    Attributes:
        recall: The share of defects with an indication on them, or None if there is no defect.
        precision: The share of indications that lie on a defect, or None if there is none.
        false_calls_per_image: The other indications, per image.
    """

    recall: float | None
    precision: float | None
    false_calls_per_image: float | None


class Evaluation(Scores, frozen=True, kw_only=True):
    """A model's scores, and what it costs.

    Attributes:
        split: The images that were scored: `train`, `val`, `test` or `all`. It is `train`
            whenever a test turns out to hold only images that the model was trained on.
        parts: The parts that the images show, or None if they cannot be told.
        intervals: The 95% confidence interval of each figure, by its key, such as `ap50`,
            `on_defect.recall` or `classes.pore.ap`. It is None unless two parts bear on it.
        iou: The overlap from which a detection has found a defect, in every figure but AP.
        on_defect: The recall and the false calls by whether an indication lies on the defect.
        outlines: How well the outlines fit, if the labels and the model both have them.
        recall_by_size: The recall at the threshold, for each range of sizes that occurs.
        sound_images: Images without a defect or an ignored region.
        sound_rejected: The share of them with a detection, or None if there is none.
        defective_images: Images with a defect.
        defective_passed: The share of them without any detection, or None.
        curves: These figures at every threshold.
        target_recall: The recall for which the threshold was picked on these very images, if any.
        target_reached: Whether some threshold gives it. If not, this one gives the most recall.
        name: What the report calls the model: its path, if that is known.
        model: The model's own name, or that of the predictions' file or the function.
        engine: The device and the precision. This and the next four are None where unknown.
        parameters: The network's parameters, folded for inference.
        gflops: Its billions of operations for one image, on average and over all its tiles.
        fps: Images per second through the network, one at a time and without decoding.
        max_detections: The most detections that an image can get.
        seen_in_training: Images that the model or an ancestor was trained on, raw or derived.
        allow_leaks: The model was trained without a check for leaks.
        model_labelled: Images whose labels are a model's, and still flagged as unchecked.
        left_out: Images that were not scored since they are no test; `findings` names them.
        findings: Warnings, and the bad files that were left out.
    """

    split: str
    parts: int | None
    intervals: dict[str, Interval | None]
    iou: float
    on_defect: OnDefect
    outlines: OutlineScores | None
    recall_by_size: list[SizeRecall]
    sound_images: int
    sound_rejected: float | None
    defective_images: int
    defective_passed: float | None
    curves: OperatingCurves
    target_recall: float | None
    target_reached: bool | None
    name: str
    model: str
    engine: str | None
    parameters: int | None
    gflops: float | None
    fps: float | None
    max_detections: int | None
    seen_in_training: int
    allow_leaks: bool
    model_labelled: int
    left_out: int
    findings: tuple[Finding, ...]

    def __repr__(self) -> str:
        return (
            f"<Evaluation of {self.model} on {self.split}: {counted(self.images, 'image')}, "
            f"AP50 {self.ap50:.3f}, recall {self.recall:.3f}, precision {self.precision:.3f}>"
        )


class Difference(msgspec.Struct, frozen=True):
    """The second model's figure less the first's, and the 95% confidence interval of that."""

    value: float | None
    interval: Interval | None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


class Defect(msgspec.Struct, frozen=True):
    """A labelled defect: its image's name, its class, and its left, top, width and height."""

    image: str
    label: str
    bbox: BoxXYWH


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """Two models on the same parts.

    Attributes:
        first: The first one's scores.
        second: The second one's.
        differences: For each figure that both have, by its key in `Evaluation.intervals`.
        only_first: The defects on which only the first has an indication, at its threshold.
        only_second: Those on which only the second has one.
    """

    first: Evaluation
    second: Evaluation
    differences: dict[str, Difference]
    only_first: list[Defect]
    only_second: list[Defect]

    def __repr__(self) -> str:
        first, second = self.first, self.second
        return (
            f"<Comparison on {first.split}: {counted(first.images, 'image')}, "
            f"AP50 {first.ap50:.3f} and {second.ap50:.3f}>"
        )
