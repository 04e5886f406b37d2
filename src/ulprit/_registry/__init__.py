"""The op registry, with the names and meanings of vLLM's IR."""

from ulprit._registry.op import Op as Op
from ulprit._registry.registration import OPS as OPS
from ulprit._registry.registration import register_op as register_op
