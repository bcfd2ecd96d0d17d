from .lineage import Lineage as Lineage
from .pixels import decode_sample as decode_sample
from .pixels import non_finite as non_finite
from .pixels import sample_bytes as sample_bytes
from .pixels import sample_pixels as sample_pixels
from .source import inspect as inspect
from .source import load as load
from .source import refuse_bad as refuse_bad
