from .folds import make_folds as make_folds
from .guessing import roboflow_original as roboflow_original
from .parts import find_parts as find_parts
from .parts import is_part as is_part
from .parts import part_key as part_key
from .parts import testable as testable
from .survey import Scan as Scan
from .survey import scan_image as scan_image
