# Searches for the fastest int8 recipe that meets goal.min_retention, on calibration.path alone.
name: auto
