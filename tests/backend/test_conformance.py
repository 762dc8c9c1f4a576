"""Each of our backends passes the suite that plugins are held to."""

import pytest

from infersweep_conformance import Conformance

pytestmark = pytest.mark.real


class TestMindSporeLite(Conformance):
    backend = "mindspore_lite"


class TestOnnxRuntime(Conformance):
    backend = "onnxruntime"


class TestOnnxRuntimeTraining(Conformance):
    backend = "onnxruntime_training"


class TestOpenVino(Conformance):
    backend = "openvino"


class TestPyTorch(Conformance):
    backend = "pytorch"


class TestTvm(Conformance):
    backend = "tvm"
