from .resources import usable_cores as usable_cores
from .runner import Progress as Progress
from .runner import Runner as Runner
from .runner import guarded as guarded
from .runner import map_ordered as map_ordered
