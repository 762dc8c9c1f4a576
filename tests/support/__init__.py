"""Builders of test data, and scripts that tests run. conftest.py has the shared fixtures."""
