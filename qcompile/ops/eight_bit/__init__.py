"""TensorFlow's eight-bit ops, in which a value is three tensors: codes, their min and their max.

Each op is a Relax op that returns a tuple and stands for a few single-result ones (`declaration`):
the arithmetic on ranges, done once on scalars, and the work on elements, which takes its outcome as
parameters and so vectorizes and fuses. `formulas` has both, and `conversions` and `layers` the ops.
"""
