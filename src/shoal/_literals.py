"""The values of the options that the lowest layers act on. They stand apart from `options`, which needs pydantic."""

from typing import Literal

Backend = Literal["auto", "cpu", "openvino", "mlx", "torch"]
Quant = Literal["q8_0", "q4_0", "none"]
KvType = Literal["f16", "q8_0"]
Split = Literal["auto", "pipeline", "replicas", "tensor"]
