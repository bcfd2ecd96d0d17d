"""The main job: from raw images and labels to a training-ready dataset."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from xrayprep.commands.augment import add_copies
from xrayprep.commands.enhance import Enhancer, ImageFormat, enhancer
from xrayprep.commands.stats import report_prepared
from xrayprep.commands.validate import Validation, validate_batch
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.enhancement.recipe import RECIPES, Recipe, stored_recipe
from xrayprep.errors import FileError, OutputError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import absolute
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.formats.registry import Format, format_named
from xrayprep.images.writer import JPEG_QUALITY
from xrayprep.loading.lineage import on_original
from xrayprep.loading.pixels import decoding_steps
from xrayprep.loading.source import load
from xrayprep.parallel.runner import guarded
from xrayprep.reporting.statistics import Stats, count
from xrayprep.simulation.augmentation import Augmentation
from xrayprep.splitting.assigning import Ratios, parse_ratios
from xrayprep.splitting.batch import SplitOptions, match_batch
from xrayprep.splitting.dividing import Division, SplitReport, divide
from xrayprep.splitting.drafts import survey_drafts
from xrayprep.splitting.growing import plan_growth
from xrayprep.splitting.ties import find_ties
from xrayprep.store.contents import Stored, read_stored, write_fingerprints
from xrayprep.store.files import check_sealed
from xrayprep.store.folder import open_folder
from xrayprep.store.plan import Plan, Product, for_format, place, unchanged
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import REPORT_NAME, check_apart, write_into
from xrayprep.text import StrPath
from xrayprep.validation.rules import Rules

_FORMATS: dict[str, ImageFormat] = {"jpeg": "jpg", "png": "png", "tiff": "tif"}


@dataclass(frozen=True, kw_only=True)
class Prepared(Result):
    """What `prepare` wrote.

    Attributes:
        split: How it divided the images.
        stats: The output's figures.
        validation: What is wrong with this batch in the output, by the names of its inputs.
        report: The page that compares the output with the input.
    """

    split: SplitReport
    stats: Stats
    validation: Validation
    report: Path


def prepare(
    source: Src,
    output: StrPath,
    *,
    ratios: Ratios = "7:2:1",
    group_by: str | None = None,
    resplit: bool = False,
    prune: bool = False,
    keep_splits: bool = False,
    recipe: Recipe | StrPath | None = "auto",
    format: ImageFormat | None = None,
    quality: int | None = None,
    augmentation: Augmentation | None = None,
    seed: int = 0,
    to: str | None = None,
    rules: Rules | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Prepared:
    """Add a source to a dataset: split, enhance, augment `train`, write, validate and report.

    An image that has a split, in the output or in the source, keeps it. If the source is the
    copy that `review` made, its corrections replace the labels of the images that the output has.

    Args:
        source: What to read.
        output: The folder to write, which may hold earlier batches.
        ratios: The shares of train, val and test that new images are to fill.
        group_by: What names an image's part; see `split`.
        resplit: Divide all the images anew, those of earlier batches too.
        prune: Drop the images whose file is gone from this source; with `run.force`, from any.
        keep_splits: Keep the source's own splits, which is the default.
        recipe: The enhancement, or None to keep the pixels as they are. `auto` is the one that
            the output or the source already has, or else `default`.
        format: `jpg` or `png` at 8 bits, or `tif` at 16; by default the output's, or `jpg`.
        quality: JPEG quality; by default the output's, or 95.
        augmentation: How many copies of each training image, and how they differ.
        seed: Decides the split, the copies and the report's sample.
        to: The label format; by default the output's, or `coco`.
        rules: Settings for the final validation. Their `group_by` also serves the split.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        UsageError: The parts cannot be told, or are too few for the splits.
    """
    run, rules = run or RunOptions(), rules or Rules()
    if keep_splits and resplit:
        raise UsageError("--keep-splits and --resplit contradict each other")
    shares, options = parse_ratios(ratios), SplitOptions(group_by or rules.group_by, resplit, prune)
    check_apart(source, output)
    check_sealed(Path(output, REPORT_NAME), force=run.force)
    dataset = load(source, read, skip_bad=True, workers=run.workers)
    with open_folder(absolute(output), force=run.force) as folder:
        # 1. What is there, and what to make of the source.
        stored = read_stored(folder)
        layout = format_named(to or folder.head.format or "coco")
        chosen = _enhancer(recipe, format, quality, stored, dataset)
        product = functools.partial(_product, chosen, layout)
        dataset = _enhanceable(for_format(dataset, layout), product)

        # 2. Which images are new. A change of recipe brings the earlier ones back.
        batch = match_batch(dataset, stored, folder, layout, options, run)
        if outdated := batch.with_other_recipe(chosen.recipe.settings if chosen else None):
            dataset = _with_originals(dataset, outdated, folder.root, read or ReadOptions())
            batch = match_batch(dataset, stored, folder, layout, options, run)

        # 3. Their parts and copies, and from those their splits and the files to make.
        ties = find_ties(batch.new, batch.history, batch.options.group_by, run)

        def planned() -> tuple[Division, Plan]:
            division = divide(ties, batch.history, shares, seed)
            plan = plan_growth(batch, division, product)
            plan.from_output |= bool(outdated)
            add_copies(plan, augmentation or Augmentation(), seed, again=False)
            return division, plan

        division, plan = planned()

        # 4. Drafts of those files. Enhancement can bring out copies that the raw images hid.
        enhanced = survey_drafts(batch, product, plan, rules.min_overlap, run)
        if ties.add_copies(enhanced, batch.earlier):
            division, plan = planned()

        # 5. Write.
        result = write_into(folder, plan, run)
        write_fingerprints(folder, ties.fingerprints)

        # 6. Check and report.
        corrected = (each.samples[0] for each in batch.others if each.new)
        checked = replace(plan.dataset, samples=(*plan.dataset.samples, *corrected))
        validation = validate_batch(batch, division, checked, enhanced, rules)
        stats = count(result.dataset)
        tasks = [task for task in plan.tasks if task.record is None]
        page = report_prepared(plan.dataset, tasks, result, stats, validation, seed=seed, run=run)
        folder.finish()
    return Prepared(
        **vars(result), split=division.report, stats=stats, validation=validation, report=page
    )


def _enhancer(
    recipe: Recipe | StrPath | None,
    format: ImageFormat | None,
    quality: int | None,
    stored: Sequence[Stored],
    dataset: Dataset,
) -> Enhancer | None:
    """Return how to enhance. What is not given follows the dataset, or an enhanced source."""
    strong = [each.settings for name, each in RECIPES.items() if "strong" in name]
    earlier = [(each.record, each.samples[0]) for each in stored if each.samples]
    # The strong recipes are for labelling by eye, and `--originals` leads back from them.
    enhanced = (s for s in dataset.samples if s.header.recipe and s.header.recipe not in strong)
    record, like = earlier[0] if earlier else (None, next(enhanced, None))
    settings = like.header.recipe if like else None
    if recipe == "auto":
        recipe = stored_recipe(settings) if settings else None if like else "default"
    if recipe is None:
        return None
    if like and settings:
        format = format or _FORMATS.get(like.header.format)
    if quality is None:
        quality = (record.steps or {}).get("quality") if record and settings else None
    return enhancer(recipe, format or "jpg", JPEG_QUALITY if quality is None else quality)


def _product(chosen: Enhancer | None, layout: Format, sample: Sample) -> Product:
    if chosen is None:
        return unchanged(sample, layout)
    return chosen.product(sample, functools.partial(place, layout=layout))


def _enhanceable(dataset: Dataset, product: Callable[[Sample], Product]) -> Dataset:
    """Return a dataset with a fault in place of each image that has another recipe already."""
    # Of `review`'s copy only the labels are needed, whatever recipe the dataset has by now.
    outcomes = {s.path: guarded(product)(s) for s in dataset.samples if not s.reviewed}
    faults = {path: each for path, each in outcomes.items() if isinstance(each, Finding)}
    good = tuple(each for each in dataset.samples if each.path not in faults)
    return replace(dataset, samples=good, findings=(*dataset.findings, *faults.values()))


def _with_originals(
    dataset: Dataset, outdated: Sequence[Stored], root: Path, read: ReadOptions
) -> Dataset:
    """Return the source together with the files that some earlier images were made from."""
    samples, faults = list(dataset.samples), []
    for each in outdated:
        try:
            sample = on_original(each.samples[0], each.record, root, read)
            if (each.record.steps or {}).get("correction") != decoding_steps(sample)["correction"]:
                raise FileError(
                    finding("image-missing", each.input, "it needs its own calibration")
                )
            samples.append(replace(sample, label_path=None))
        except FileError as error:
            faults.append(error.finding)
    if faults:
        raise OutputError(
            f"a dataset has one recipe, and these images of {root} cannot be made again with this "
            "one; give no recipe to keep the dataset's, or choose another folder",
            faults,
        )
    classes = dict.fromkeys((*dataset.classes, *(d.label for s in samples for d in s.defects)))
    return replace(dataset, samples=tuple(samples), classes=tuple(classes))
