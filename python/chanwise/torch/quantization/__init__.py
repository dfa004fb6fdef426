"""From a float model to an int8 one, by quantisation-aware training or by calibration alone."""

from chanwise.torch.quantization._float import FloatConv
from chanwise.torch.quantization._int8 import Int8Conv
from chanwise.torch.quantization._models import calibrating, convert, load, prepare_qat
from chanwise.torch.quantization._observer import Observer
from chanwise.torch.quantization._qat import QatConv

__all__ = ["FloatConv", "Int8Conv", "Observer", "QatConv", "calibrating", "convert", "load", "prepare_qat"]

# A pickle names a class by its module, which would otherwise be a private one that could then never move.
FloatConv.__module__ = Int8Conv.__module__ = Observer.__module__ = QatConv.__module__ = __name__
