"""`tune`: MetaSchedule over the templates' knobs, measured on the target hardware."""

from qcompile.tuning.tuner import tune

__all__ = ["tune"]
