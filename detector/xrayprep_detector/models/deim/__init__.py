"""The DEIM family: the baseline, and the wheel detector that is built on it.

The methods are those of DEIM, D-FINE, RT-DETR and PP-HGNetV2, and of "An Automatic Detection
Model for Low-Contrast Discrete Defects on Aluminum Alloy Wheels". The code is our own.
"""
