"""`tune`: a search for a model's fastest settings, measured on the target hardware.

`tuner.py` has the stages of a run, `decisions.py` those that time the whole model, and `search.py`
the loop over the layers' knobs. docs/tuning.md describes the method.
"""

from qcompile.tuning.tuner import tune

__all__ = ["tune"]
