from .names import shorten as shorten
from .notebook import annotated_png as annotated_png
from .previews import Preview as Preview
from .previews import close_up as close_up
from .templating import template as template
