"""MOVED"""

from shoal.text.constraints.constraint import Constraint as Constraint
from shoal.text.constraints.matcher import GrammarCompiler as GrammarCompiler
