from .names import shorten as shorten
from .previews import Preview as Preview
from .previews import close_up as close_up
