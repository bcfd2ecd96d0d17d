import numpy as np
import pytest
from skimage import filters

from xrayprep.enhancement import (
    Recipe,
    blend,
    emphasise,
    enhance_stages,
    preview_sheet,
    quantise,
    unsharp_mask,
)


def test_unsharp_mask_agrees_with_scikit_image(brightness):
    expected = filters.unsharp_mask(brightness, radius=3, amount=1.5, preserve_range=True)
    sharp = unsharp_mask(brightness, Recipe(unsharp_sigma=3, unsharp_amount=1.5))
    inside = np.s_[12:-12, 12:-12]
    np.testing.assert_allclose(sharp[inside], expected[inside], atol=1e-3)


def test_emphasis_gives_faint_detail_its_gain_and_bounds_halos():
    recipe = Recipe(emphasis_noise=0, emphasis_gain=10, emphasis_fine_gain=10)
    ripple = np.tile(1e-6 * np.sin(np.arange(256) * 0.6), (64, 1))
    gain = emphasise(0.5 + ripple, recipe)[32, 64:192].std() / ripple.std()
    assert gain == pytest.approx(11, rel=0.03)
    wall = np.tile((np.arange(256) >= 128) * 1.0, (64, 1))
    assert np.abs(emphasise(wall, recipe) - wall)[:, :124].max() < 0.15


def test_blend_is_at_one_to_alpha():
    assert blend(np.full((1, 1), 0.3), np.full((1, 1), 0.9), 0.5) == pytest.approx(0.5)


def test_quantise_clips_and_rounds():
    values = np.array([[-0.3, 0.003, 0.999, 1.4]], np.float32)
    assert quantise(values).tolist() == [[0, 1, 255, 255]]
    assert quantise(values, np.uint16).tolist() == [[0, 197, 65469, 65535]]


def test_stages_that_are_off_are_left_out(wheel):
    stages = enhance_stages(wheel, Recipe(emphasis=False))
    assert list(stages) == ["original", "fusion", "unsharp", "blend"]


def test_the_preview_has_a_captioned_panel_for_each_stage(wheel):
    sheet = preview_sheet(wheel)
    panels = np.hsplit(sheet, 5)
    assert len({panel[:30].tobytes() for panel in panels}) == 5
    assert len({panel[30:].tobytes() for panel in panels}) == 5
    assert preview_sheet(wheel, Recipe(fusion=False)).shape[1] == sheet.shape[1] * 4 // 5


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (3000, 40), (700, 700)])
def test_the_preview_is_bounded(shape):
    sheet = preview_sheet(np.zeros(shape, np.float32))
    assert sheet.dtype == np.uint8
    assert sheet.shape[0] <= 1100
    assert sheet.shape[1] <= 2600
