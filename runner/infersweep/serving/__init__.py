"""All that an artifact needs in order to answer: raw inputs to arrays, and arrays to answers.

Scoring, `predict` and exports run this same code. An export holds a copy of it, so it imports
nothing else of infersweep, and neither may a backend's session module.
"""
