"""Carries a ``Layer`` into a kernel as data, so that all the layers run the same kernel."""

from pallas_kernels.operands import Layer


def as_operand(layer: Layer | None) -> Layer | None:
    """Gives the index an axis, which an operand in global memory must have."""
    return layer and Layer(layer.index[None], layer.count)


def load(operand: Layer | None) -> Layer | None:
    """Undoes ``as_operand``, inside a kernel."""
    return operand and Layer(operand.index[0], operand.count)
