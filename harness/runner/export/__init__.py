"""Writing a saved model as one ONNX file."""
