"""Narrow models of any depth, in which every layer gives the rewrites work."""

import numpy as np

from tests.support.placed_models import vision_transformer
from tests.support.small_graphs import Net


def resnet(convolutions):
    """One residual stream, batch normalization, and channels uneven enough to be equalized."""
    net = Net(3, 8, 8)

    def conv(name, source, inputs, gain):
        gains = gain * np.exp(np.linspace(-3, 0, 16))
        constants = gains, net.normal(16) * gains / 10, net.normal(16) / 10, np.ones(16)
        made = net.conv(name, source, inputs, 16)
        net.weights[f"{name}.1"] /= np.float32(np.exp(np.linspace(-3, 0, inputs)))[:, None, None]
        return net.op("BatchNormalization", f"{name}_norm", made, *constants)

    stream = net.op("Relu", "stem_relu", conv("stem", "x", 3, 0.1))
    for at in range(convolutions // 2):
        inner = net.op("Relu", f"{at}/relu", conv(f"{at}/a", stream, 16, 1))
        total = net.op("Add", f"{at}/add", conv(f"{at}/b", inner, 16, 1 / convolutions), stream)
        stream = net.op("Relu", f"{at}/out", total)
    flat = net.op("Flatten", "flat", net.op("GlobalAveragePool", "pool", stream))
    net.op("Gemm", "head", flat, net.normal(16, 16), net.normal(16) / 10, transB=1)
    return net


def transformer(blocks):
    """Queries and keys are scaled apart, as exporters do, which gives the cleaning work."""
    net = vision_transformer(blocks)
    for node in [it for it in net.nodes if it.name.endswith("/scores")]:
        at, later = net.nodes.index(node), net.nodes
        net.nodes = later[:at]
        node.input[:] = [net.op("Mul", f"{name}_scaled", name, 0.9) for name in node.input]
        net.nodes += later[at:]
    return net
