"""Optional kernels for the two steps where plain torch is slow: the scan and deformable sampling.

Each equals its plain form in `models` up to rounding, so this folder can be deleted without
changing a result. A kernel belongs here only while `benchmarks/acceleration.py` shows that it
saves a tenth of a whole command.
"""
