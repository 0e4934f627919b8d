"""ONNX's ops in NumPy, for those whose reference implementation departs from onnxruntime. They run in the clear."""
