"""A small fully convolutional detector that also draws outlines.

It joins known parts: a feature pyramid (Lin et al., CVPR 2017), the dense head and the
task-aligned assignment that `lmhd` uses, and a mask head. Nothing in it depends on the size of
its input, so it learns from small windows and then takes a whole frame in one pass.
"""
