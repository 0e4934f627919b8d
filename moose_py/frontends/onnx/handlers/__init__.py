"""The handlers, each of which translates one of ONNX's ops into the DSL, to run on shares."""
