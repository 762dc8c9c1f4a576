"""OpenCV's DNN module. Every infersweep command imports this file, so it must not import cv2."""

from infersweep.backend import Backend, Request
from infersweep.steps import Step
from infersweep_onnx import onnx_model


class OpenCv(Backend):
    session = "infersweep_opencv.session:OpenCvSession"
    worker = "opencv"
    libraries = ("opencv-python-headless",)

    def plan(self, request: Request) -> Step:
        return self.step("infersweep_opencv.build:describe", {"model": onnx_model(request)})
