"""Eight-bit weights and products for an ONNX graph. The head and the calibration stay in fp32."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from regraft.deploy.graph import quietly

# Transformers have a few huge channels, which ruin one scale for a whole tensor. Each block gets its own.
_BLOCK = 64
_INT8_PRODUCTS = 4  # ONNX Runtime's "accuracy level"


def quantise(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> onnx.ModelProto:
    """`inputs` are typical values of the graph's input, from which convolutions learn their ranges."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    in_convolutions = sum(sizes.get(node.input[1], 0) for node in model.graph.node if node.op_type == "Conv")
    in_products = sum(sizes.get(node.input[1], 0) for node in _backbone_products(model.graph))
    with quietly():
        if in_convolutions > in_products:
            return _quantise_convolutions(model, inputs)
        return _quantise_products(model)


def _backbone_products(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The matrix products that apply to every position, unlike those of the head."""
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    return [node for node in graph.node if node.op_type == "MatMul" and ranks.get(node.input[0], 0) > 2]


def _quantise_products(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    chosen = {node.name for node in _backbone_products(model.graph)}
    quantiser = MatMulNBitsQuantizer(
        model,
        bits=8,
        block_size=_BLOCK,
        is_symmetric=True,
        accuracy_level=_INT8_PRODUCTS,
        nodes_to_exclude=[node.name for node in model.graph.node if node.name not in chosen],
    )
    quantiser.process()
    return quantiser.model.model


def _quantise_convolutions(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantType, quantize_static

    # The first convolution is small, and every later one would enlarge its errors.
    first = next(node.name for node in model.graph.node if node.op_type == "Conv")
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantize_static(
            source,
            target,
            _Examples(model.graph.input[0].name, inputs),
            op_types_to_quantize=["Conv"],
            nodes_to_exclude=[first],
            per_channel=True,
            reduce_range=True,  # or sums overflow on processors without VNNI, and answers differ by machine
            activation_type=QuantType.QUInt8,
        )
        return onnx.load(target)


class _Examples:
    """Inputs in the form that ONNX Runtime's calibration reads."""

    def __init__(self, name: str, inputs: Iterable[np.ndarray]) -> None:
        self._feeds = ({name: value} for value in inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)
