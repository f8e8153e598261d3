"""All the operators together."""

from shoal.backends.cpu.recording.attention import AttentionRecorder
from shoal.backends.cpu.recording.experts import ExpertRecorder
from shoal.backends.cpu.recording.pointwise import PointwiseRecorder
from shoal.backends.cpu.recording.recurrent import RecurrentRecorder
from shoal.backends.cpu.recording.rows import RowRecorder


class Recorder(AttentionRecorder, ExpertRecorder, PointwiseRecorder, RecurrentRecorder, RowRecorder):
    """An `Ops[Buffer]`."""
