import cv2
import numpy as np

from xrayprep.copies import find_copies, fingerprint
from xrayprep.copies.thumbnails import nearest_thumbnails, thumbnail
from xrayprep.simulation import simulate_wheel


def test_plain_jpegs_are_found_among_castings_of_one_design():
    castings = [simulate_wheel(2048, rng=seed, design=4, defects=0).pixels for seed in range(12)]
    stretched = [cv2.normalize(each, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U) for each in castings]
    encoded = [cv2.imencode(".jpg", each, [cv2.IMWRITE_JPEG_QUALITY, 70])[1] for each in stretched]
    pictures = [*castings, *(cv2.imdecode(each, cv2.IMREAD_GRAYSCALE) for each in encoded[:4])]
    matches = find_copies(list(map(fingerprint, pictures)), pictures.__getitem__, workers=1)
    assert [(each.first, each.second) for each in matches] == [(n, 12 + n) for n in range(4)]


def test_only_twins_stand_out_also_across_blocks():
    rng = np.random.default_rng(0)
    design = rng.random((24, 24))
    pictures = [design + rng.normal(0, 0.005, design.shape) for _ in range(2500)]
    pictures += [3 * each + rng.normal(7, 0.001, design.shape) for each in pictures[:50]]
    pairs = nearest_thumbnails(list(map(thumbnail, pictures)))
    assert [pair for pair, clear in pairs.items() if clear] == [(n, 2500 + n) for n in range(50)]
