"""Everything that runs beside a built model: pre- and post-processing, loading and timing.

Scoring, `predict` and exports all run this code. An export holds an unchanged copy of it, so its
imports are relative and it uses nothing else of infersweep.
"""
