"""Splitting a dataset into train, val and test."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from xrayprep.dataset.model import SPLITS, Dataset
from xrayprep.errors import OutputError
from xrayprep.formats.paths import absolute
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.loading.source import load
from xrayprep.splitting.assigning import Ratios, parse_ratios
from xrayprep.splitting.batch import SplitOptions, match_batch
from xrayprep.splitting.dividing import SplitReport, divide, pooled
from xrayprep.splitting.growing import plan_growth
from xrayprep.splitting.ties import History, find_ties
from xrayprep.store.contents import read_stored, write_fingerprints
from xrayprep.store.folder import open_folder
from xrayprep.store.plan import for_format, format_to_write, unchanged
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import check_apart, write_into
from xrayprep.text import StrPath


@dataclass(frozen=True, kw_only=True)
class SplitResult(Result):
    """What `split` wrote, and how it divided the images."""

    split: SplitReport


def split(
    source: Src,
    output: StrPath,
    *,
    ratios: Ratios = "7:2:1",
    seed: int = 0,
    group_by: str | None = None,
    resplit: bool = False,
    prune: bool = False,
    to: str | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> SplitResult:
    """Add a source to a dataset of train, val and test, stratified by class, with parts whole.

    An image that has a split, in the output or in the source, keeps it.

    Args:
        source: What to read.
        output: The folder to write, which may hold earlier batches.
        ratios: The shares of train, val and test that new images are to fill.
        seed: Decides among equally good splits.
        group_by: What names an image's part: `folder`, a regular expression's captures, `none`
            or `auto`. By default as in earlier batches, or else `auto`. Copies of one picture
            stay together in any case.
        resplit: Divide all the images anew, those of earlier batches too.
        prune: Drop the images whose file is gone from this source; with `run.force`, from any.
        to: The label format to write; by default the output's, or else the source's.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        UsageError: The parts cannot be told, or are too few for the splits.
        OutputError: The output's images are enhanced in another way than the source's.
    """
    run = run or RunOptions()
    shares, options = parse_ratios(ratios), SplitOptions(group_by, resplit, prune)
    check_apart(source, output)
    dataset = load(source, read, skip_bad=True, workers=run.workers)
    with open_folder(absolute(output), force=run.force) as folder:
        layout = format_to_write(dataset, to or folder.head.format)
        dataset = for_format(dataset, layout)
        batch = match_batch(dataset, read_stored(folder), folder, layout, options, run)
        if other := batch.with_other_recipe():
            raise OutputError(
                f"{other[0].file} is not enhanced as this source is, and a dataset has one recipe; "
                "add the source with `xrayprep prepare`, or choose another folder"
            )
        ties = find_ties(batch.new, batch.history, batch.options.group_by, run)
        division = divide(ties, batch.history, shares, seed)
        plan = plan_growth(batch, division, lambda each: unchanged(each, layout))
        result = write_into(folder, plan, run)
        write_fingerprints(folder, ties.fingerprints)
        folder.finish()
    return SplitResult(**vars(result), split=division.report)


def split_dataset(
    dataset: Dataset,
    *,
    ratios: Ratios = "7:2:1",
    seed: int = 0,
    group_by: str | None = None,
    resplit: bool = False,
    run: RunOptions | None = None,
) -> tuple[Dataset, SplitReport]:
    """Like `split`, but only set each sample's `split` and `group`; nothing is written."""
    if resplit:
        samples = (replace(each, split=None) for each in pooled(dataset.samples))
        dataset = replace(dataset, samples=tuple(samples))
    shares = parse_ratios(ratios)
    ties = find_ties(dataset, History(), group_by, run or RunOptions())
    divided, _, findings, report = divide(ties, History(), shares, seed)
    divided.sort(key=lambda each: (SPLITS.index(each.split or ""), each.name))
    return replace(dataset, samples=tuple(divided), findings=findings), report
