import pytest
import torch
from msgspec.structs import replace

from helpers import parts, save, shape, write_labelme
from xrayprep.simulation import simulate_wheel
from xrayprep_detector import TrainOptions, train
from xrayprep_detector.models import TINY
from xrayprep_detector.training.recipe import Augmentation, recipe_for


@pytest.fixture(scope="module")
def one_thread():
    """Tiny models gain nothing from threads, which only spin when other jobs hold the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def data(tmp_path):
    """Six training and three validation images of 96×64."""
    parts(tmp_path / "data/train", 9)
    (tmp_path / "data/val").mkdir()
    for path in sorted((tmp_path / "data/train").iterdir())[12:]:
        path.rename(tmp_path / "data/val" / path.name)
    return tmp_path / "data"


@pytest.fixture
def quick(tmp_path, one_thread):
    """Train the tiny model for a moment; keywords are options, or else `train`'s own."""

    def call(source, name="run", **keys):
        own = {key: keys.pop(key) for key in TrainOptions.__struct_fields__ if key in keys}
        options = TrainOptions(**{"model": TINY, "epochs": 1, "batch": 3} | own)
        return train(source, tmp_path / name, options, device="cpu", **keys)

    return call


@pytest.fixture(scope="session")
def overfitted(tmp_path_factory):
    """Four simulated wheels, one of them sound, and a tiny model that has learnt them by heart."""
    root = tmp_path_factory.mktemp("overfitted")
    size = (96, 64)
    for number in range(4):
        wheel = simulate_wheel(
            size,
            rng=number,
            defects=1 if number else 0,
            kinds=[("pore", "inclusion")[number % 2]],
            defect_size=(10, 14),
            contrast_to_noise=(20, 30),
        )
        shapes = [shape(each.label, "polygon", each.outline.tolist()) for each in wheel.defects]
        for split in ("train", "val"):
            path = save(root / "data" / split / f"wheel{number}.tif", wheel.pixels)
            write_labelme(path.with_suffix(".json"), path.name, shapes, size)
    recipe = replace(recipe_for(TINY, "default"), augmentation=Augmentation(flip_x=False))
    options = TrainOptions(
        model=TINY, recipe=recipe, epochs=120, learning_rate=4e-3, allow_leaks=True
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    result = train(root / "data", root / "run", options, device="cpu", precision="float32")
    torch.set_num_threads(threads)
    return root / "data", result
