"""The int8 recipes. They rewrite an ONNX graph into the QDQ form that the frontend reads."""
