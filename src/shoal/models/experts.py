"""MOVED"""

from shoal.models.parts import DenseAndExperts as DenseAndExperts
from shoal.models.parts import Experts as Experts
from shoal.models.parts import FeedForward as FeedForward
from shoal.models.parts import TopKRouting as TopKRouting
from shoal.models.parts import experts_of as experts_of
