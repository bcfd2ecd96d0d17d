"""Dividing a dataset into train, val and test without parting a group, and growing it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
