import cv2
import numpy as np
import pytest

from xrayprep.enhancement import Window, fuse_exposures, fuse_virtual_exposures, virtual_exposures


@pytest.fixture
def stack(brightness):
    rng = np.random.default_rng(0)
    return [
        np.clip(rng.normal(brightness * gain, 3), 0, 255).astype(np.uint8)
        for gain in (90, 250, 600)
    ]


@pytest.mark.parametrize(("contrast", "exposure"), [(1, 1), (0, 1), (1, 0), (0.5, 2)])
def test_fusion_agrees_with_opencv(stack, contrast, exposure):
    expected = cv2.createMergeMertens(contrast, 0, exposure).process(stack)
    fused = fuse_exposures(stack, contrast_weight=contrast, exposure_weight=exposure)
    assert cv2.PSNR(fused, expected, 1) > 55


def test_virtual_fusion_agrees_with_opencv(brightness):
    exposures = [255 * exposure for exposure in virtual_exposures(brightness)]
    expected = cv2.createMergeMertens(0, 0, 1).process(exposures)
    np.testing.assert_allclose(fuse_virtual_exposures(brightness), expected, atol=1e-4)


def test_depth_does_not_change_the_fusion(stack):
    wide = np.array(stack, np.uint16)
    expected = fuse_exposures(stack)
    for fused in (
        fuse_exposures(wide * 257),
        fuse_exposures(wide / 255),
        fuse_exposures(wide * 16, window=Window(0, 255 * 16)),
    ):
        np.testing.assert_allclose(fused, expected, atol=1 / 255)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (40, 33)])
def test_flat_exposures_fuse_to_a_flat_image(shape):
    fused = fuse_exposures([np.full(shape, level, np.uint8) for level in (0, 255)])
    np.testing.assert_allclose(fused, 0.5, atol=1e-6)


def test_one_exposure_is_its_own_fusion(brightness):
    np.testing.assert_array_equal(fuse_exposures([brightness]), brightness)


def test_a_bad_stack_is_refused(stack):
    for bad in ([], [stack[0], stack[1][1:]]):
        with pytest.raises(ValueError, match="of one size"):
            fuse_exposures(bad)
    with pytest.raises(ValueError, match="contrast_weight"):
        fuse_exposures(stack, contrast_weight=-1)
