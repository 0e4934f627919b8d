"""Debug a network with the layers of ResNet-50, one of which overflows, and write the report to the path given."""

import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import moose_py as pm

WIDTH, SIDE = 8, 32  # ResNet-50 itself has 64 and 224


def resnet(broken="layer3.2.conv2", blocks=(3, 4, 6, 3)):
    """Return an ONNX model with random weights, of which those of the layer `broken` are far too large."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def node(op, name, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weight(name, values):
        weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def conv(name, x, channels, filters, size, stride=1, gain=1.0):
        scale = gain * (1e5 if name == broken else 1) * np.sqrt(2 / (channels * size * size))
        w = weight(f"{name}.weight", np.clip(rng.normal(0, scale, (filters, channels, size, size)), -16000, 16000))
        return node("Conv", name, x, w, strides=[stride] * 2, pads=[size // 2] * 4)

    x, channels = node("Relu", "relu", conv("conv1", "image", 3, WIDTH, 7, 2)), WIDTH
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer, count in enumerate(blocks):
        for block in range(count):
            name, width, stride = f"layer{layer + 1}.{block}", WIDTH << layer, 2 if layer and not block else 1
            y = node("Relu", f"{name}.relu1", conv(f"{name}.conv1", x, channels, width, 1))
            y = node("Relu", f"{name}.relu2", conv(f"{name}.conv2", y, width, width, 3, stride))
            y = conv(f"{name}.conv3", y, width, 4 * width, 1, gain=0.5)
            x = x if block else conv(f"{name}.downsample", x, channels, 4 * width, 1, stride)
            x, channels = node("Relu", f"{name}.relu3", node("Add", f"{name}.add", x, y)), 4 * width
    x = node("Flatten", "flatten", node("GlobalAveragePool", "avgpool", x))
    node("MatMul", "logits", x, weight("fc.weight", rng.normal(0, channels**-0.5, (channels, 10))))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 10])
    return helper.make_model(helper.make_graph(nodes, "resnet", [image], [logits], weights))


def main(path):
    model = resnet()
    predictor = pm.predictors.from_onnx(model, pm.fixed(14, 23))
    image = np.random.default_rng(1).normal(size=(1, 3, SIDE, SIDE))
    began = time.process_time()
    report = pm.debug.compare(predictor, image, tolerance=1e-3)
    found = time.process_time()
    report.name = "resnet50.onnx"
    report.save(path)
    print(f"{len(model.graph.node)} nodes\n{report.fault}\n{report.recommendation}")
    print(f"CPU seconds: {found - began:.1f} to find the fault, {time.process_time() - found:.1f} for the rest")


if __name__ == "__main__":
    main(sys.argv[1])
