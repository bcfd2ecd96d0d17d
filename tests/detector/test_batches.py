import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import save, shape, write_labelme
from xrayprep.batch.runner import Runner
from xrayprep_detector import TrainOptions
from xrayprep_detector.models import TINY
from xrayprep_detector.preprocessing import preprocessing_for
from xrayprep_detector.training.batches import Batches
from xrayprep_detector.training.images import ImageStore
from xrayprep_detector.training.recipe import Augmentation, recipe_for
from xrayprep_detector.training.settings import make_plan

DEFAULT, PAPER = recipe_for(TINY, "default"), recipe_for(TINY, "paper")


@pytest.fixture
def marks(tmp_path):
    """Dark images with one white, labelled block each; some blocks pass the edge."""
    for number in range(6):
        left, top = 30 * number, 10 + 12 * number
        image = np.full((101, 163), 10 + number, np.uint8)
        image[top : top + 18, left : left + 26] = 255
        path = save(tmp_path / f"{number}.png", image)
        block = shape(points=((left, top), (left + 26, top + 18)))
        write_labelme(path.with_suffix(".json"), path.name, [block], (163, 101))
    return xrayprep.load(tmp_path).samples


def batches_of(samples, recipe=DEFAULT, seed=0, **keys):
    options = TrainOptions(model=TINY, recipe=recipe, image_size=128, batch=4, seed=seed)
    preprocessing = preprocessing_for(samples, 128)
    store = ImageStore(samples, preprocessing, runner=Runner(1), **keys)
    return Batches(store, ["pore"], preprocessing.canvas, make_plan(options, samples, on_cpu=True))


def flat(batch):
    return [part.tobytes() for example in batch for part in example]


def test_boxes_stay_on_their_defects(marks):
    batches = batches_of(
        marks, replace(DEFAULT, augmentation=replace(DEFAULT.augmentation, tone=0))
    )
    covered = bright = 0
    for step in range(40):
        for pixels, boxes, _ in batches.make(step, 0.5):
            inside = np.zeros(pixels.shape, bool)
            for left, top, right, bottom in boxes.round().astype(int):
                assert pixels[top:bottom, left:right].mean() > 0.75
                inside[top:bottom, left:right] = True
            covered += (pixels[inside] > 0.6).sum()
            bright += (pixels > 0.6).sum()
    assert covered > 0.97 * bright


@pytest.mark.parametrize("recipe", [DEFAULT, PAPER], ids=["default", "paper"])
def test_boxes_are_inside_and_never_empty(marks, recipe):
    batches = batches_of(marks, recipe)
    for step in range(40):
        batch = batches.make(step, step / 40)
        assert len({each.pixels.shape for each in batch}) == 1
        for pixels, boxes, labels in batch:
            height, width = pixels.shape
            assert height % 32 == width % 32 == 0 and pixels.dtype == np.float32
            assert pixels.min() >= 0 and pixels.max() <= 1 and len(boxes) == len(labels)
            assert (boxes >= 0).all() and (boxes[:, 2:] <= (width, height)).all()
            assert (boxes[:, 2:] > boxes[:, :2]).all()


def test_a_batch_depends_only_on_seed_and_step(marks):
    whole = batches_of(marks).make(5, 0.5)
    uncached = batches_of(marks, cache_bytes=0)
    uncached.make(9, 0.5)
    assert flat(uncached.make(5, 0.5)) == flat(whole)
    assert flat(uncached.make(5, 0.5, rank=1, ranks=2)) == flat(whole[1::2])
    assert flat(uncached.make(7, 0.5)) != flat(whole)
    assert flat(batches_of(marks, seed=1).make(5, 0.5)) != flat(whole)


def test_each_epoch_shows_every_image(marks):
    batches = batches_of(marks, replace(DEFAULT, augmentation=Augmentation()))
    for steps in ((0, 1), (2, 3)):
        shades = {each.pixels.min() for step in steps for each in batches.make(step, 0.5)}
        assert len(shades) == 6


def test_dense_augmentation_follows_the_share_of_the_run(marks):
    batches = batches_of(marks, PAPER)
    early, middle, late = (
        max(len(each.boxes) for step in range(8) for each in batches.make(step, progress))
        for progress in (0.01, 0.3, 0.95)
    )
    assert early == late == 1 < middle


def test_an_image_that_changes_during_a_run_is_an_error(marks):
    one = 2 * 128 * 79
    store = ImageStore(marks, preprocessing_for(marks, 128), runner=Runner(1), cache_bytes=2 * one)
    assert store.cached_bytes == 2 * one
    save(marks[4].path, np.zeros((101, 163), np.uint8))
    with pytest.raises(xrayprep.InputError, match=r"4\.png"):
        store[4]


@pytest.mark.parametrize("recipe", [DEFAULT, PAPER], ids=["default", "paper"])
@pytest.mark.parametrize("total", [50, 3000])
def test_a_run_of_any_length_goes_through_the_whole_schedule(recipe, total):
    schedule = recipe.schedule
    rates = [schedule.rate(step + 1, step / total) for step in range(total)]
    assert rates[0] < 0.05 and rates[total // 9] == 1
    assert rates[-1] == pytest.approx(schedule.floor, abs=0.01)
    assert np.prod([schedule.decay(step + 1) for step in range(total // 5)]) < 1e-3
    assert 1 / (1 - schedule.decay(total)) < total / 3


def test_the_paper_recipe_has_its_settings(marks):
    plan = make_plan(TrainOptions(recipe="paper"), marks, on_cpu=False)
    assert (plan.name, plan.options.epochs, plan.batch) == ("wheel-s", 120, 16)
    assert (plan.image_size, plan.config.queries, plan.config.denoising) == (640, 300, 100)
    assert plan.options.learning_rate == 2e-4
    assert PAPER.schedule.rate(1000, 1000 / 36000) == 0.25


def test_a_crowded_image_gets_enough_queries(marks):
    crowded = [replace(marks[0], annotations=marks[0].defects * 400), *marks[1:]]
    assert make_plan(TrainOptions(), marks, on_cpu=True).config.queries == 50
    assert make_plan(TrainOptions(), crowded, on_cpu=True).config.queries == 400
