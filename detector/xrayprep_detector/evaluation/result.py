"""What `evaluate` returns, and writes as JSON."""

from __future__ import annotations

from xrayprep.errors import counted
from xrayprep.findings import Finding
from xrayprep_detector.evaluation.metrics import Scores
from xrayprep_detector.evaluation.operating import OperatingCurves, SizeRecall


class Evaluation(Scores, frozen=True, kw_only=True):
    """A model's scores, and what it costs.

    Attributes:
        split: The images that were scored: `train`, `val`, `test` or `all`. It is `train`
            whenever a test turns out to hold only images that the model was trained on.
        recall_by_size: The recall at the threshold, for each range of sizes that occurs.
        sound_images: Images without a defect or an ignored region.
        sound_rejected: The share of them with a detection, or None if there is none.
        defective_images: Images with a defect.
        defective_passed: The share of them without any detection, or None.
        curves: These figures at every threshold.
        target_recall: The recall for which the threshold was picked on these very images, if any.
        target_reached: Whether some threshold gives it. If not, this one gives the most recall.
        model: The model's name.
        engine: The device and the precision.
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
    recall_by_size: list[SizeRecall]
    sound_images: int
    sound_rejected: float | None
    defective_images: int
    defective_passed: float | None
    curves: OperatingCurves
    target_recall: float | None
    target_reached: bool | None
    model: str
    engine: str
    parameters: int
    gflops: float
    fps: float
    max_detections: int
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
