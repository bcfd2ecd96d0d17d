import numpy as np
import pytest

import xrayprep
from helpers import save
from xrayprep import ReadOptions
from xrayprep_detector import Detector, detect


@pytest.mark.parametrize("enhanced", [False, True])
def test_a_model_of_corrected_frames_takes_no_uncorrected_one(quick, data, tmp_path, enhanced):
    read = ReadOptions(dark=save(tmp_path / "dark.tif", np.full((64, 96), 10, np.uint16)))
    if enhanced:
        xrayprep.enhance(data, tmp_path / "enhanced", read=read)
    run = quick(tmp_path / "enhanced") if enhanced else quick(data, read=read)
    model, frame = Detector.load(run.last), next(data.glob("val/*.tif"))
    [refused] = detect(frame, model)
    assert refused.detections is None and "--dark" in refused.findings[0].fix
    zeros = ReadOptions(dark=save(tmp_path / "zeros.tif", np.zeros((64, 96), np.uint16)))
    for source, options in [(frame, read), (frame, zeros)]:
        assert next(detect(source, model, read=options)).error is None
    if enhanced:
        assert next(detect(next(tmp_path.glob("enhanced/**/*.jpg")), model)).error is None
