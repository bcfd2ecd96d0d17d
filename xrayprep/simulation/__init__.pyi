from .casting import VIEWS as VIEWS
from .casting import View as View
from .exposure import Exposure as Exposure
from .placement import Defect as Defect
from .shapes import DEFECT_KINDS as DEFECT_KINDS
from .wheel import MIN_SIZE as MIN_SIZE
from .wheel import Wheel as Wheel
from .wheel import simulate_wheel as simulate_wheel
