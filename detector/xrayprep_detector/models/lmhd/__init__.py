"""LMHD, a one-stage detector of steel surface defects (Liu et al., PLOS ONE 2025).

No code was published. This is written from the paper's text and from the descriptions of its
parts, each of which is credited where it is defined.
"""
