"""MOVED"""

from shoal.models.parts import Activation as Activation
from shoal.models.parts import Bounds as Bounds
from shoal.models.parts import Convolution as Convolution
from shoal.models.parts import Linear as Linear
from shoal.models.parts import Mlp as Mlp
from shoal.models.parts import Norm as Norm
from shoal.models.parts import Rope as Rope
