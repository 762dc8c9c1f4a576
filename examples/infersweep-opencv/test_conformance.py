from infersweep_conformance import Conformance


class TestOpenCv(Conformance):
    backend = "opencv"
