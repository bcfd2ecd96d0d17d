"""Reading another program's predictions: COCO results, YOLO files, or the lines of `detect`."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np

from xrayprep.dataset import Dataset, Sample, annotate, defect_region, make_shape
from xrayprep.errors import FileError, InputError, counted, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, absolute, decode_rle, fold, in_split, take_split
from xrayprep.images import split_suffix
from xrayprep.text import StrPath, malformed, parse_json, read_text
from xrayprep_detector.boxes import Detections, Outline
from xrayprep_detector.evaluation.reported import (
    NamedDetection,
    Rows,
    corners,
    drawn,
    misfit,
    named_rows,
)

Id = int | str

_YOLO_CLASSES = "classes.txt"


@dataclass(frozen=True)
class Predictions:
    """Any model's detections, to be scored in place of a model of ours.

    Attributes:
        path: A file of COCO results, a file of the JSON lines that `detect` prints, or a folder
            of YOLO prediction files.
    """

    path: StrPath


class _Line(msgspec.Struct):
    path: str
    detections: list[NamedDetection] | None = None
    error: str | None = None


class _Mask(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


class _Result(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, float, float, float] | None = None
    file_name: str | None = None
    segmentation: list[list[float]] | _Mask | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int


class _Categories(msgspec.Struct):
    categories: list[_Category]


class _Image(msgspec.Struct):
    id: Id
    file_name: str


class _ImageList(_Categories):
    images: list[_Image]


def read_predictions(
    path: Path,
    dataset: Dataset,
    samples: Sequence[Sample],
    read: ReadOptions,
    findings: list[Finding],
) -> Rows:
    """Return the predictions for some of a dataset's images.

    Raises:
        InputError: They cannot be read, or speak of images or classes that the dataset lacks.
    """
    images = _Images(path, dataset, samples)
    # Renaming and dropping move the classes, so that a number no longer tells one.
    in_order = None if read.rename or read.drop else dataset.classes
    try:
        if path.is_dir():
            return _read_yolo(path, images, in_order)
        if fold(path.suffix) == ".txt":
            raise misfit(path, "for YOLO prediction files, give their folder")
        text = read_text(path, dataset.encoding)
        if re.match(r"\s*\[", text):
            return _read_coco(path, text, images, in_order)
        return _read_lines(path, text, images, findings)
    except FileError as error:
        raise InputError(f"cannot use the predictions: {error}") from None


class _Images:
    """Finds the samples that predictions speak of."""

    def __init__(self, origin: Path, dataset: Dataset, wanted: Sequence[Sample]) -> None:
        self.origin, self.dataset, self.wanted = origin, dataset, wanted

    def named(self, names: Iterable[str], *, stems: bool = False) -> dict[str, Sample]:
        """Return the image of each path, by the longest end that they share.

        Args:
            names: Paths, perhaps as another machine spells them.
            stems: They have no suffix.
        """
        by_end = defaultdict(list)
        for sample in self.dataset:
            ways = (_steps(split_suffix(each)[0]) for each in (str(sample.path), in_split(sample)))
            for end in {steps[at:] for steps in ways for at in range(len(steps))}:
                by_end[end].append(sample)
        exact = {str(sample.path): sample for sample in self.dataset}
        found: dict[str, Sample] = {}
        taken: dict[int, str] = {}
        for name in names:
            steps = _steps(name if stems else split_suffix(name)[0])
            ends = (steps[at:] for at in range(len(steps)))
            fitting = next((by_end[end] for end in ends if end in by_end), [])
            found[name] = exact.get(os.path.abspath(name)) or self._only(name, fitting)
            other = taken.setdefault(id(found[name]), name)
            if os.path.abspath(other) != os.path.abspath(name):
                both = f"both {other} and {name} would be the image {in_split(found[name])}"
                raise misfit(self.origin, both)
        return found

    def _only(self, name: str, fitting: list[Sample]) -> Sample:
        if not fitting:
            names = (PurePosixPath(each.name).name for each in self.dataset)
            hint = near_match(PurePosixPath(name).name, names)
            raise misfit(self.origin, f"{self.dataset.root} has no image for {name!r}{hint}")
        split, suffix = take_split("/".join(_steps(name)))[0], fold(split_suffix(name)[1])
        fitting = [each for each in fitting if each.split == split] or fitting
        fitting = [
            each for each in fitting if fold(split_suffix(each.name)[1]) == suffix
        ] or fitting
        if len(fitting) > 1:
            first, second = map(in_split, fitting[:2])
            message = f"{name!r} may be {first} or {second}; give it the same folders"
            raise misfit(self.origin, message)
        return fitting[0]

    def positions(self, samples: Sequence[Sample]) -> list[int]:
        """Return each one's position among those wanted, or -1."""
        wanted = {(each.path, each.name): at for at, each in enumerate(self.wanted)}
        positions = [wanted.get((each.path, each.name), -1) for each in samples]
        if samples and max(positions) < 0:
            raise misfit(
                self.origin,
                f"it is for other images, such as {in_split(samples[0])}, and for none of the "
                f"{counted(len(wanted), 'image')} to score, such as {in_split(self.wanted[0])}; "
                "choose them with --split",
            )
        return positions


def _steps(path: str) -> tuple[str, ...]:
    return tuple(each for each in re.split(r"[/\\]", fold(path)) if each not in ("", "."))


def _read_lines(path: Path, text: str, images: _Images, findings: list[Finding]) -> Rows:
    decoder, lines = msgspec.json.Decoder(_Line, strict=False), {}
    for number, row in enumerate(text.split("\n"), 1):
        try:
            if row.strip():
                line = decoder.decode(row)
                lines[line.path] = line  # As in a folder that is watched, the latest stands.
        except (msgspec.MsgspecError, RecursionError) as error:
            kinds = "neither a list of COCO results nor the JSON lines of `detect`"
            raise malformed(path, f"it is {kinds}: line {number}: {error}") from None
    if not lines:
        raise malformed(path, "the file is empty")
    positions = images.positions(list(images.named(lines).values()))
    by_position = dict(zip(positions, lines.values(), strict=True))
    answers = []
    for at, sample in enumerate(images.wanted):
        line = by_position.get(at, _Line("", error="there is no line for it"))
        answers.append(line.detections)
        if line.detections is None:
            message = f"{path.name} has no answer: {line.error or 'its line has no detections'}"
            findings.append(finding("prediction-missing", sample.path, message))
    return named_rows(answers)


def _read_coco(path: Path, text: str, images: _Images, classes: Sequence[str] | None) -> Rows:
    results = parse_json(text, path, msgspec.json.Decoder(list[_Result], strict=False))
    file_names = {each.image_id: each.file_name for each in results}
    samples, categories, by_name = _coco_tables(path, file_names, images)
    position = dict(zip(samples, images.positions(list(samples.values())), strict=True))
    results = [each for each in results if position[each.image_id] >= 0]
    used = dict.fromkeys(each.category_id for each in results)
    if by_name and not categories.keys() >= set(map(str, used)):
        categories = {}  # It was written without these labels, and counts the classes itself.
    categories = categories or _numbered_classes(path, list(used), classes or ())
    for unknown in (each for each in used if str(each) not in categories):
        known = ", ".join(f"{number} is {name}" for number, name in categories.items())
        raise misfit(path, f"the labels have no category_id {unknown!r}; in them {known}")
    index = {each: at for at, each in enumerate(used)}
    # Tracing masks is slow, and only outlined labels need it.
    traced = any(each.segmentation for each in results) and not all(
        each.box_only for sample in images.wanted for each in sample.defects
    )
    found = Detections(
        corners([each.bbox or _bbox(path, each, samples[each.image_id]) for each in results]),
        np.array([each.score for each in results], np.float64),
        np.array([index[each.category_id] for each in results], np.int64),
        tuple(_joined(_rings(path, each, samples[each.image_id])) for each in results)
        if traced
        else None,
    )
    positions = np.array([position[each.image_id] for each in results], np.intp)
    return Rows(positions, found, [categories[str(each)] for each in used])


def _rings(path: Path, result: _Result, sample: Sample) -> Sequence[Sequence[float]]:
    """Return a result's polygons, or the edges of its mask and of the holes in it."""
    if not isinstance(mask := result.segmentation, _Mask):
        return [each for each in mask or () if len(each) >= 6 and len(each) % 2 == 0]
    if mask.size != (sample.height, sample.width):
        size = f"{mask.size[1]}×{mask.size[0]}"
        raise misfit(path, f"a mask for {in_split(sample)} is for an image of {size} pixels")
    try:
        left, patch = decode_rle(mask.counts, sample.width, sample.height)
    except ValueError as error:
        raise misfit(path, f"a mask for {in_split(sample)} is unusable: {error}") from None
    if not patch.any():
        return []
    from xrayprep_detector.measures import rings

    region = defect_region(annotate("", [make_shape("mask", (left, 0), mask=patch)]))
    return [[value for point in ring for value in point] for ring in rings(region)]


def _bbox(path: Path, result: _Result, sample: Sample) -> Sequence[float]:
    """Return the box of a result that has only a segmentation."""
    if result.segmentation is None:
        raise misfit(path, f"a result for {in_split(sample)} has no bbox and no segmentation")
    points = np.concatenate(_rings(path, result, sample) or [(0, 0)]).reshape(-1, 2)
    return *points.min(0), *np.ptp(points, 0)


def _joined(rings: Sequence[Sequence[float]]) -> Outline | None:
    """Return polygons as one ring, which reaches each by a bridge without width."""
    if not rings[1:]:
        return drawn(rings)
    return drawn([value for each in rings for value in (*each, *each[:2], *rings[0][:2])])


def _coco_tables(
    path: Path, file_names: dict[Id, str | None], images: _Images
) -> tuple[dict[Id, Sample], dict[str, str], bool]:
    """Return each used image id's sample, any class names by id, and whether no id was known."""
    dataset = images.dataset
    # `detect` writes `X.results.json` for `X.json`, and lists the images itself if there is none.
    partner = path.with_name(path.name.replace(".results.json", ".json"))
    files = {each.label_path for each in dataset if each.image_id is not None}
    named = {each for each in files if each and partner != path and each.name == partner.name}
    by_id: dict[str, Sample] = {}
    categories: dict[str, str] = {}
    if partner != path and partner.is_file() and not named:
        listed = parse_json(read_text(partner), partner, msgspec.json.Decoder(_ImageList))
        names = {str(each.id): os.path.join(path.parent, each.file_name) for each in listed.images}
        found = images.named(names.values())
        by_id = {number: found[name] for number, name in names.items()}
        categories = {str(each.id): str(each.name) for each in listed.categories}
    elif files:
        own = named if len(named) == 1 else {each.label_path for each in images.wanted}
        by_id = _by_id([each for each in dataset if each.label_path in own])
        if not by_id:
            raise misfit(path, "the splits use the same image ids; choose one with --split")
        by_id = _by_id(dataset.samples) or by_id
        categories = _categories(path, sorted(filter(None, own)), dataset.encoding)

    # Ultralytics gives a file's name, or its stem as the id: a number, if it is one.
    numbers = {
        int(stem): stem
        for each in dataset
        if dataset.format == "yolo" and (stem := each.path.stem).isdecimal()
    }
    stems: dict[Id, str] = {}
    for key, name in file_names.items():
        if name:
            stems[key] = split_suffix(name)[0]
        elif str(key) not in by_id:
            if isinstance(key, int) and key not in numbers:
                cause = "" if by_id else ", and are not in COCO's format; give that copy as SRC"
                raise misfit(path, f"the labels have no image_id {key}{cause}")
            stems[key] = numbers[key] if isinstance(key, int) else key
    found = images.named(stems.values(), stems=True) if stems else {}
    samples = {key: found[stems[key]] if key in stems else by_id[str(key)] for key in file_names}
    return samples, categories, by_id.keys().isdisjoint(map(str, file_names))


def _by_id(samples: Sequence[Sample]) -> dict[str, Sample]:
    """Return samples by their image ids, or none if two share one."""
    numbered = [each for each in samples if each.image_id is not None]
    by_id = {str(each.image_id): each for each in numbered}
    return by_id if len(by_id) == len(numbered) else {}


def _categories(origin: Path, files: Sequence[Path], encoding: str | None) -> dict[str, str]:
    names: dict[str, str] = {}
    for file in files:
        content = parse_json(read_text(file, encoding), file, msgspec.json.Decoder(_Categories))
        for each in content.categories:
            if names.setdefault(str(each.id), str(each.name)) != str(each.name):
                differs = f"category_id {each.id} differs between the splits"
                raise misfit(origin, f"{differs}; choose one with --split")
    return names


def _numbered_classes(origin: Path, used: Sequence[Id], classes: Sequence[str]) -> dict[str, str]:
    """Return the class names by id for labels without ids, which programs count from 0 or 1."""
    firsts = [first for first, sign in ((0, 0), (1, len(classes))) if sign in used]
    if used and not (classes and len(firsts) == 1):
        doubt = "cannot tell which class each category_id is"
        raise misfit(origin, f"{doubt}; give the labels as the COCO file that the model was run on")
    return {str(number): name for first in firsts for number, name in enumerate(classes, first)}


def _read_yolo(folder: Path, images: _Images, classes: Sequence[str] | None) -> Rows:
    files = sorted(each for each in absolute(folder).rglob("*.[tT][xX][tT]") if each.is_file())
    for listed in (each for each in files if fold(each.name) == _YOLO_CLASSES):
        classes = list(map(str.strip, read_text(listed, images.dataset.encoding).splitlines()))
    by_stem = {
        str(each.with_suffix("")): each for each in files if fold(each.name) != _YOLO_CLASSES
    }
    if not by_stem:
        raise misfit(folder, "it holds no YOLO prediction file (.txt)")
    if classes is None:
        advice = f"list the model's classes in order, one per line, in a {_YOLO_CLASSES} there"
        raise misfit(folder, f"with --rename or --drop, {advice}")
    samples = list(images.named(by_stem, stems=True).values())
    answers: list[list[NamedDetection] | None] = [[] for _ in images.wanted]
    for file, sample, at in zip(by_stem.values(), samples, images.positions(samples), strict=True):
        if at >= 0:
            answers[at] = _yolo_detections(file, sample, classes)
    return named_rows(answers)


def _yolo_detections(file: Path, sample: Sample, classes: Sequence[str]) -> list[NamedDetection]:
    """Read rows of a class, a box's centre and size or an outline's points, and a score."""
    found, across, down = [], sample.width, sample.height
    for number, row in enumerate(read_text(file).splitlines(), 1):
        try:
            if not (values := list(map(float, row.split()))):
                continue
        except ValueError as error:
            raise malformed(file, f"line {number}: {error}") from None
        if len(values) < 6 or len(values) % 2:
            advice = "Ultralytics writes the score with save_conf=True"
            raise malformed(file, f"line {number} is not a class, a box and a score; {advice}")
        label, *points, score = values
        if label not in range(len(classes)):
            known = f"the classes are {', '.join(classes)}, from 0"
            raise malformed(file, f"line {number}: there is no class {label:g}; {known}")
        xs, ys = [x * across for x in points[::2]], [y * down for y in points[1::2]]
        if len(xs) == 2:
            box, outline = (xs[0] - xs[1] / 2, ys[0] - ys[1] / 2, xs[1], ys[1]), None
        else:
            box = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
            outline = list(zip(xs, ys, strict=True))
        found.append(NamedDetection(classes[int(label)], score, box, outline))
    return found
