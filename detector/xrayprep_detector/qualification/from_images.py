"""The evidence that a detector gives on labelled images."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from xrayprep.copies import sketch
from xrayprep.dataset import Dataset, Sample, digest_of
from xrayprep.errors import FileError, InputError, UsageError, counted
from xrayprep.findings import Finding, errors_in, finding
from xrayprep.formats import ReadOptions, Src
from xrayprep.loading import decode_sample, load, refuse_bad, sample_bytes
from xrayprep.store import RunOptions
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.evaluation.selection import labelled_in, parts_of, real_and_checked
from xrayprep_detector.inspection.acceptance import Limits
from xrayprep_detector.inspection.measuring import Scale
from xrayprep_detector.inspection.parts import combine
from xrayprep_detector.qualification.evidence import Evidence
from xrayprep_detector.qualification.examining import Examiner, View
from xrayprep_detector.qualification.planting import Planting
from xrayprep_detector.qualification.rates import error_rate
from xrayprep_detector.qualification.result import Basis, Subject, checksum_list

_COPIES = frozenset(("augmented", "planted"))


class ImageStudy:
    """The images on which a detector is to be qualified, checked to be a fair test.

    Attributes:
        unit: That of the flaws' sizes.
        inputs: The source's files.

    Raises:
        InputError: An image is bad, none can be a test, or the model was trained on one.
        UsageError: The parts cannot be told, or only some images have a pixel size.
    """

    def __init__(
        self,
        source: Src,
        examiner: Examiner,
        *,
        split: str | None,
        group_by: str | None,
        planting: Planting | None,
        read: ReadOptions,
        run: RunOptions,
    ) -> None:
        self._examiner, self._planting, self._run, self._group_by = (
            examiner,
            planting,
            run,
            group_by,
        )
        dataset = load(source, read, skip_bad=True)
        self.inputs, self._read = dataset.files, read
        self._split = split or next((s for s in ("test", "val") if s in dataset.splits), "all")
        labelled, self._findings = labelled_in(dataset, self._split)
        if planting and any(each.header.recipe for each in labelled):
            dataset = load(source, dataclasses.replace(read, originals=True), skip_bad=True)
            labelled, self._findings = labelled_in(dataset, self._split)
        self._root = dataset.root
        self._samples = real_and_checked(labelled, dataset.root, self._findings)
        self._parts = parts_of(dataset, self._samples, group_by)
        exposures = [
            each
            for each in dataset
            if self._split in (each.split, "all") and not _COPIES.intersection(each.provenance)
        ]
        self._views_of = Counter(parts_of(dataset, exposures, group_by))
        if planting:
            self._keep([_is_sound(each) for each in self._samples], "no sound image to plant into")
        self._runner = run.runner_for(self._samples)
        self._validated = 0
        self._files = self._hash_and_refuse_seen(dataset)
        self._repeats = self._join_repeats()
        self.unit = _unit(self._samples, examiner.scale)
        if planting:
            planting.steps(examiner.scale.spacing(self._samples[0].header))

    def _pairs(self) -> Iterator[tuple[Sample, str]]:
        return zip(self._samples, self._parts, strict=True)

    def _keep(self, wanted: Sequence[bool], if_none: str) -> None:
        kept = [pair for pair, keep in zip(self._pairs(), wanted, strict=True) if keep]
        if not kept:
            raise InputError(f"{self._root}: {if_none}", self._findings)
        self._samples, self._parts = [each for each, _ in kept], [part for _, part in kept]

    def _hash_and_refuse_seen(self, dataset: Dataset) -> dict[str, str]:
        training = self._examiner.detector.card.training
        known = training, training.with_val()
        inspect = functools.partial(_hash_and_seen, known=known, encoding=dataset.encoding)
        told = self._parts
        with contextlib.suppress(UsageError):  # --group-by must not hide a part that is known.
            told = parts_of(dataset, self._samples)
        named = list(zip(self._samples, self._parts, told, strict=True))
        results = list(self._runner.each("hash", inspect, named))
        hashes: dict[Path, str] = {}
        seen = []
        for sample, result in zip(self._samples, results, strict=True):
            if isinstance(result, Finding):
                self._findings.append(result)
                continue
            hashes[sample.path], (was_seen, was_val) = result
            self._validated += was_val
            if was_seen:
                seen.append(
                    finding("trained-on", sample.path, "the model was trained on it or its part")
                )
        if seen:
            count = f"{len(seen):,} of these {counted(len(self._samples), 'image')}"
            raise InputError(f"the model knows {count}, so they cannot qualify it", seen)
        self._keep([not isinstance(each, Finding) for each in results], "no usable image")
        for path in {each.label_path for each in self._samples if each.label_path}:
            hashes[path] = hashlib.sha256(path.read_bytes()).hexdigest()
        return dict(sorted((self._listed(path), own) for path, own in hashes.items()))

    def _listed(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._root)).as_posix()

    def _join_repeats(self) -> int:
        """Make one part of those that share a file under two names, and count such files."""
        first: dict[str, str] = {}
        joined: dict[str, str] = {}

        def whole(part: str) -> str:
            while part in joined:
                part = joined[part]
            return part

        for sample, part in self._pairs():
            other = whole(first.setdefault(self._files[self._listed(sample.path)], part))
            if (own := whole(part)) != other:
                joined[own] = other
                self._views_of[other] += self._views_of.pop(own)
        self._parts = list(map(whole, self._parts))
        return len(self._samples) - len(first)

    def evidence(self, seed: int) -> Evidence:
        """Run the detector, and return what it found and how it judged."""
        views = list(self._views(seed))
        refuse_bad(self._findings, skip_bad=self._run.skip_bad)
        if not views:
            raise InputError(f"{self._root}: no usable image", self._findings)
        by_part = defaultdict(list)
        for view in views:
            by_part[view.part].append(view)
        # A view that was left out may have shown a defect, or decided the verdict.
        whole = [own for part, own in by_part.items() if len(own) == self._views_of[part]]
        judged = [] if errors_in(self._findings) else whole
        verdicts = Counter(map(_truth_and_verdict, judged))
        sound = sum(count for (truth, _), count in verdicts.items() if truth is False)
        defective = verdicts[True, "pass"] + verdicts[True, "reject"]
        undecided = verdicts[False, "undecided"], verdicts[True, "undecided"]
        return Evidence(
            trials=sorted(trial for view in views for trial in view.trials),
            unit=self.unit,
            basis=self._basis,
            sound_rejected=error_rate(sound - verdicts[False, "pass"], sound),
            defective_passed=error_rate(verdicts[True, "pass"], defective),
            undecided=sum(undecided),
            false_calls=sum(view.false_calls for view in views),
            opportunities=len(views),
            subject=self._subject(len(views), len(by_part), seed),
            notes=list(self._notes(views, *undecided)),
            findings=self._findings,
        )

    def _views(self, seed: int) -> Iterator[View]:
        examiner = self._examiner
        images = self._runner.each("qualify", examiner.load, self._samples)
        for number, (image, part) in enumerate(zip(images, self._parts, strict=True)):
            if isinstance(image, Finding):
                self._findings.append(image)
                continue
            self._findings += image.findings
            view = examiner.examine(image, part)
            try:
                if self._planting:
                    frames = len(self._samples)
                    view.trials.extend(
                        examiner.planted_trials(image, part, self._planting, number, frames, seed)
                    )
            except FileError as error:
                self._findings.append(error.finding)
            else:
                yield view

    @property
    def _basis(self) -> Basis:
        if self._planting:
            return "planted"
        return "simulated" if "simulated" in self._samples[0].provenance else "real"

    def _subject(self, images: int, parts: int, seed: int) -> Subject:
        examiner, detector = self._examiner, self._examiner.detector
        spacing = examiner.scale.spacing(self._samples[0].header)
        counts = f"{counted(images, 'image')} of {counted(parts, 'part')}"
        grouping = f", by --group-by {self._group_by}" if self._group_by else ""
        settings = {
            "images": f"{self._split}: {counts}{grouping}",
            "threshold": f"{examiner.threshold:g}",
            "detector": f"{detector.engine.description}, at most {detector.max_detections} "
            f"detections per image{', with flips' if detector.flips else ''}",
            "hit": "an indication of any class that lies on the defect, and is not far larger",
            "size": f"the {examiner.measure} of the label, in {self.unit}",
            "limits": _changes(examiner.limits, Limits()) or "any defect rejects",
            "seed": str(seed),
        }
        if reading := _changes(self._read, ReadOptions()):
            settings["reading"] = reading
        if spacing and examiner.scale != Scale():
            settings["pixel size"] = f"{spacing.column:g} × {spacing.row:g} mm"
        if self._planting:
            settings["planted"] = self._planting.describe(spacing)
        return Subject(
            source=self._root.name,
            data_sha256=hashlib.sha256(os.fsencode(checksum_list(self._files))).hexdigest(),
            files=self._files,
            model=detector.card.name,
            model_sha256=detector.sha256,
            settings=settings,
        )

    def _notes(
        self, views: Sequence[View], undecided_sound: int, undecided_defective: int
    ) -> Iterator[str]:
        samples, training = self._samples, self._examiner.detector.card.training
        if self._planting:
            yield (
                "The defects were planted by software. A figure on planted defects is not one on "
                "real defects, least of all for a model that was trained on planted ones."
            )
        if "simulated" in samples[0].provenance:
            yield "The images are simulated. A figure on them is not one on real parts."
        if self._split == "val":
            yield "These are validation images, which flatter a model that they helped to choose."
        elif self._validated:
            yield (
                f"The model was validated on {self._validated:,} of these images, or on their "
                "parts. Such images flatter a model that they helped to choose."
            )
        if training.allow_leaks:
            yield "The model was trained with --allow-leaks, so it may know these parts."
        if not training.images:
            yield "The model does not record its training images, so it may know these."
        if boxes := sum(defect.box_only for each in samples for defect in each.defects):
            yield f"Boxes give the size of {counted(boxes, 'label')}, and so overstate it."
        if excused := sum(d.crowd or d.difficult for each in samples for d in each.defects):
            yield f"Left out as marked crowd or difficult: {counted(excused, 'label')}."
        if self._repeats:
            yield f"Copies of another file, counted with it: {counted(self._repeats, 'image')}."
        if len({each.part for each in views}) == len(views) > 1 and self._basis != "simulated":
            yield (
                "Each image counts as a part of its own. If some show the same part, the bounds "
                "are too narrow: set --group-by."
            )
        spacings = (self._examiner.scale.spacing(each.header) for each in samples)
        if any(each and each.plane != "part" for each in spacings):
            yield "The pixel size may be the detector's, so sizes include any magnification."
        if count := undecided_sound + undecided_defective:
            in_doubt = sum(each.verdict.result == "undecided" for each in views)
            yield (
                f"The station would not judge {in_doubt:,} of {counted(len(views), 'image')}, "
                f"whose hits and misses still count. That leaves {counted(count, 'part')} "
                f"undecided: {undecided_sound:,} sound, taken as rejected, and "
                f"{undecided_defective:,} defective, which are not counted."
            )
        if unfit := {e.path for e in self._findings if e.code in ("not-a-test", "unlabelled")}:
            yield f"Left out as unlabelled or no fair test: {counted(len(unfit), 'image')}."
        if bad := {each.path for each in errors_in(self._findings)}:
            yield (
                f"Left out as bad: {counted(len(bad), 'file')}. Any part may thus lack a view, so "
                "the verdicts on parts are not counted."
            )


def _hash_and_seen(
    named: tuple[Sample, str, str], known: Sequence[TrainingInfo], encoding: str | None
) -> tuple[str, list[bool]]:
    sample, *parts = named
    data = sample_bytes(sample, encoding)
    digest = digest_of(data)
    # A source that was never prepared records no parts, but its names may still tell them.
    forms = [replace(sample, group=part) for part in parts]
    picture = sketch(decode_sample(sample, data).pixels) if known[0].sketches else None
    seen = [
        any(each.has_seen(form, digest) for form in forms) or each.has_seen(sample, digest, picture)
        for each in known
    ]
    return hashlib.sha256(data).hexdigest(), seen


def _changes(settings: object, defaults: object) -> str:
    """Return the settings that are not at their defaults, as JSON, or an empty string."""
    own, usual = (msgspec.to_builtins(each, enc_hook=os.fspath) for each in (settings, defaults))
    changed = {key: value for key, value in own.items() if value != usual.get(key)}
    return json.dumps(changed, ensure_ascii=False) if changed else ""


def _is_sound(sample: Sample) -> bool:
    return not (sample.defects or sample.ignored_regions)


def _truth_and_verdict(views: Sequence[View]) -> tuple[bool | None, str]:
    """Return whether a part is defective, if its labels tell, and the verdict that counts.

    A defective part with a view in doubt could not have passed, whatever the model found. To count
    it only where another view rejects it would keep the model's hits and drop its misses.
    """
    truths = {each.defective for each in views}
    defective = True if True in truths else None if None in truths else False
    if defective and any(each.verdict.result == "undecided" for each in views):
        return True, "undecided"
    return defective, combine(each.verdict for each in views).result


def _unit(samples: Sequence[Sample], scale: Scale) -> str:
    known = {scale.spacing(each.header) is not None: each for each in samples}
    if len(known) > 1:
        raise UsageError(
            f"{known[True].path} states its pixel size and {known[False].path} does not, so their "
            "flaws cannot share a curve; give --pixel-size"
        )
    return "mm" if True in known else "px"
