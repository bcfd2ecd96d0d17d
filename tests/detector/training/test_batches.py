import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import save, shape, write_labelme
from xrayprep_detector import TrainOptions
from xrayprep_detector.checkpoints.input_settings import Tiling
from xrayprep_detector.inference.preprocessing import preprocessing_for
from xrayprep_detector.models import TINY
from xrayprep_detector.training.batches import Batches
from xrayprep_detector.training.exposure import noised
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.planted import Planter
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


def batches_of(samples, recipe=DEFAULT, seed=0, cache_bytes=1 << 30, **keys):
    keys = {"model": TINY, "recipe": recipe, "image_size": 128, "batch": 4, "seed": seed} | keys
    plan = make_plan(TrainOptions(**keys), samples, on_cpu=True)
    preprocessing = preprocessing_for(samples, plan.framing.canvas, plan.framing.tiling)
    run = xrayprep.RunOptions(workers=1)
    store = ImageStore(samples, preprocessing, run=run, cache_bytes=cache_bytes)
    planter = Planter(store, ["pore"], run=run) if plan.options.simulate else None
    return Batches(store, ["pore"], plan, planter)


def flat(batch):
    return [part.tobytes() for example in batch for part in example]


@pytest.mark.parametrize("tile", [False, True])
def test_boxes_stay_on_their_defects(marks, tile):
    varied = replace(DEFAULT.augmentation, tone=0, turn=True, stretch=1.5, ramp_epochs=0)
    batches = batches_of(marks, replace(DEFAULT, augmentation=varied), tile=tile)
    covered = bright = 0
    for step in range(40):
        for pixels, boxes, *_ in batches.make(step, 0.5):
            inside = np.zeros(pixels.shape, bool)
            for left, top, right, bottom in boxes.round().astype(int):
                assert pixels[top:bottom, left:right].mean() > 0.7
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
        for pixels, boxes, labels, _ in batch:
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


@pytest.mark.parametrize("tiling", [None, Tiling(overlap=8, reduction=0.5)])
def test_images_beyond_the_cache_are_not_read_again(marks, tiling):
    preprocessing, run = preprocessing_for(marks, (128, 96), tiling), xrayprep.RunOptions()
    whole = ImageStore(marks, preprocessing, run=run)
    store = ImageStore(marks, preprocessing, run=run, cache_bytes=whole.cached_bytes // 3)
    assert store.cached_bytes == whole.cached_bytes // 3
    marks[4].path.unlink()
    assert all((store[at].levels == whole[at].levels).all() for at in range(len(marks)))


def test_simulated_defects_are_added_and_labelled(overfitted):
    samples = [each for each in xrayprep.load(overfitted[0]).samples if each.split == "train"]
    samples = [
        replace(s, annotations=tuple(a for a in s.defects if a.label == "pore")) for s in samples
    ]
    still = replace(DEFAULT, augmentation=Augmentation(flip_x=False, planted=1, spacing=50))
    plain, planted = (
        batches_of(samples, still, image_size=96, simulate=simulate) for simulate in (None, True)
    )
    added = 0
    for step in range(5):
        for before, after in zip(plain.make(step, 0.5), planted.make(step, 0.5), strict=True):
            new = after.boxes[len(before.boxes) :]
            change = abs(after.pixels - before.pixels)
            assert bool(len(new)) == change.any()
            for left, top, right, bottom in new.round().astype(int):
                assert change[top:bottom, left:right].max() > 0.005
            added += len(new)
    assert added > 5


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
    assert (plan.options.image_size, plan.config.queries, plan.config.denoising) == (640, 300, 100)
    assert plan.options.learning_rate == 2e-4
    assert PAPER.schedule.rate(1000, 1000 / 36000) == 0.25


def test_a_crowded_image_gets_enough_queries(marks):
    crowded = [replace(marks[0], annotations=marks[0].defects * 400), *marks[1:]]
    assert make_plan(TrainOptions(model="wheel-n"), marks, on_cpu=True).config.queries == 50
    assert make_plan(TrainOptions(model="wheel-n"), crowded, on_cpu=True).config.queries == 400


def test_rare_defects_still_fill_the_mosaics(marks):
    rare = [marks[2], *[replace(marks[0], annotations=())] * 99]
    batches = batches_of(
        rare, replace(DEFAULT, augmentation=Augmentation(dense=(0, 1), mosaic=1, focus=1))
    )
    assert np.mean([len(each.boxes) for step in range(10) for each in batches.make(step, 0.5)]) > 1


@pytest.mark.parametrize(("box", "turned"), [((0, 0, 20, 22), True), ((0, 0, 8, 40), False)])
def test_defects_that_lie_one_way_are_not_turned(marks, box, turned):
    alike = [replace(s, annotations=(replace(s.defects[0], box=box),) * 2) for s in marks]
    assert make_plan(TrainOptions(), alike, on_cpu=True).recipe.augmentation.turn == turned


@pytest.mark.parametrize("own", [1e-4, 2e-2])
def test_added_noise_is_in_proportion_to_the_images_own(own):
    rng = np.random.default_rng(0)
    shading = np.linspace(0.2, 0.8, 128, dtype=np.float32)[None].repeat(128, 0)
    image = shading + rng.normal(0, own, shading.shape).astype(np.float32)
    added = [(noised(image.copy(), 1, rng) - image).std() / own for _ in range(100)]
    assert min(added) == 0 and 0.85 < max(added) < 1.1


def test_sound_images_are_planted_in_more_and_cut_up_less(marks):
    real, sound = (
        make_plan(TrainOptions(), marks, on_cpu=True, sound=each).recipe.augmentation
        for each in (False, True)
    )
    assert sound.planted > real.planted and sound.mosaic < real.mosaic
