"""From settings to a network: the one place that knows every family."""

from __future__ import annotations

from xrayprep.errors import UsageError
from xrayprep_detector.models.config import DeimConfig, ModelConfig
from xrayprep_detector.models.deim.model import Deim
from xrayprep_detector.models.fcn.model import Fcn
from xrayprep_detector.models.fcn_config import FcnConfig
from xrayprep_detector.models.lmhd.model import Lmhd
from xrayprep_detector.models.network import Network


def build_model(config: ModelConfig, classes: int) -> Network:
    """Return a network for `classes` classes, initialised from torch's global generator.

    Raises:
        UsageError: The settings contradict each other, or there is no class.
    """
    if classes < 1:
        raise UsageError("a detector needs at least one class")
    config.check()
    if isinstance(config, FcnConfig):
        return Fcn(config, classes)
    return Deim(config, classes) if isinstance(config, DeimConfig) else Lmhd(config, classes)
