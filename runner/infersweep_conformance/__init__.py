"""What every backend must do, as pytest tests. Subclass `Conformance`, and name the backend."""

import pytest

pytest.register_assert_rewrite("infersweep_conformance.suite")

from infersweep_conformance.suite import Conformance  # noqa: E402

__all__ = ["Conformance"]
