"""MOVED"""

from shoal.models.parts import Attention as Attention
from shoal.models.parts import DeltaRule as DeltaRule
from shoal.models.parts import GatedDelta as GatedDelta
from shoal.models.parts import Heads as Heads
from shoal.models.parts import KvType as KvType
from shoal.models.parts import LatentAttention as LatentAttention
from shoal.models.parts import Mamba2 as Mamba2
from shoal.models.parts import Mixer as Mixer
from shoal.models.parts import ShortConv as ShortConv
from shoal.models.parts import StateSpace as StateSpace
from shoal.models.parts import state_size as state_size
