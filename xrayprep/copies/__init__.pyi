from .fingerprints import Fingerprint as Fingerprint
from .fingerprints import fingerprint as fingerprint
from .matching import Match as Match
from .matching import find_copies as find_copies
from .sketches import Sketches as Sketches
from .sketches import sketch as sketch
