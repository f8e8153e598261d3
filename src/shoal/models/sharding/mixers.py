"""Divides a mixer by its heads, each with its KV or recurrent state. One with too few is computed whole."""

from dataclasses import replace
from itertools import pairwise

from shoal.models.mixers import Attention, GatedDelta, Heads, LatentAttention, Mamba2, Mixer, ShortConv
from shoal.models.sharding.cutter import Cutter, Runs
from shoal.models.shares import Division, divide


def shard_mixer(cut: Cutter, mixer: Mixer) -> Mixer:
    own: Mixer | None
    match mixer:
        case Attention():
            own = _attention(cut, mixer)
        case LatentAttention():
            own = _latent_attention(cut, mixer)
        case ShortConv():
            own = _short_conv(cut, mixer)
        case GatedDelta():
            own = _gated_delta(cut, mixer)
        case Mamba2():
            own = _mamba2(cut, mixer)
    return own or replace(mixer, output=cut.split(mixer.output))


def _grouped_heads(cut: Cutter, count: int, groups: int) -> tuple[Division, range] | None:
    """Divides heads where neighbours share their keys. Also gives this rank's groups.

    A rank has whole groups, or with more ranks than groups, some heads of one group.
    """
    size = count // groups
    if whole := divide(groups, cut.shares):
        return whole.times(size), whole.runs(cut.rank)[0]
    if len(cut.shares) == 1:
        return None
    teams, edges = divide(len(cut.shares), (1,) * groups) or Division((0, len(cut.shares))), [0]
    for first, stop in pairwise(teams.edges):
        heads = divide(size, cut.shares[first:stop]) if stop - first > 1 else Division((0, size))
        if not heads:
            return None
        edges += [edges[-1] + edge for edge in heads.edges[1:]]
    group = edges[cut.rank] // size
    return Division(tuple(edges)), range(group, group + 1)


def _columns(heads: range, size: int, offset: int = 0) -> Runs:
    return (range(offset + heads.start * size, offset + heads.stop * size),)


def _heads(cut: Cutter, heads: Heads, division: Division, kv_count: int) -> Heads:
    own = division.runs(cut.rank)
    return replace(
        heads,
        count=division.size(cut.rank),
        kv_count=kv_count,
        sinks=heads.sinks and cut.vector(heads.sinks, own),
        position_bias=heads.position_bias and cut.matrix(heads.position_bias, own),
    )


def _attention(cut: Cutter, mixer: Attention) -> Attention | None:
    if not (divided := _grouped_heads(cut, mixer.heads.count, mixer.heads.kv_count)):
        return None
    heads, kv_heads = divided
    columns, keys = heads.times(mixer.heads.size), _columns(kv_heads, mixer.heads.size)
    return Attention(
        heads=_heads(cut, mixer.heads, heads, len(kv_heads)),
        query=cut.rows(mixer.query, columns.runs(cut.rank)),
        key=mixer.key and cut.rows(mixer.key, keys),
        value=mixer.value and cut.rows(mixer.value, keys),
        gate=mixer.gate and cut.rows(mixer.gate, columns.runs(cut.rank)),
        output=cut.split(mixer.output, columns),
    )


def _latent_attention(cut: Cutter, mixer: LatentAttention) -> LatentAttention | None:
    """All heads read the one latent, so each rank computes and stores it."""
    if not (heads := divide(mixer.heads.count, cut.shares)):
        return None

    def own(rows: int) -> Runs:
        return heads.times(rows // heads.width).runs(cut.rank)

    return replace(
        mixer,
        heads=_heads(cut, mixer.heads, heads, 1),
        query=cut.rows(mixer.query, own(mixer.query.weight.rows)),
        query_rope=cut.rows(mixer.query_rope, own(mixer.query_rope.weight.rows)),
        key_up=cut.matrix(mixer.key_up, own(mixer.key_up.rows)),
        value_up=cut.matrix(mixer.value_up, own(mixer.value_up.rows)),
        output=cut.split(mixer.output, heads.times(mixer.value_up.rows // heads.width)),
    )


def _short_conv(cut: Cutter, mixer: ShortConv) -> ShortConv | None:
    if not (columns := cut.blocks(mixer.input.weight.rows)):
        return None
    own = columns.runs(cut.rank)
    return ShortConv(
        input=cut.rows(mixer.input, own),
        input_gate=cut.rows(mixer.input_gate, own),
        output_gate=cut.rows(mixer.output_gate, own),
        convolution=cut.convolution(mixer.convolution, own),
        output=cut.split(mixer.output, columns),
    )


def _gated_delta(cut: Cutter, mixer: GatedDelta) -> GatedDelta | None:
    scan = mixer.scan
    if scan.tiled:  # a key head's value heads lie in each of several runs
        tile = divide(scan.key_heads, cut.shares)
        divided = tile and (Division(tile.edges, scan.value_heads // scan.key_heads), tile.runs(cut.rank)[0])
    else:
        divided = _grouped_heads(cut, scan.value_heads, scan.key_heads)
    if not divided:
        return None
    (heads, key_heads), keys = divided, scan.key_heads * scan.key_size
    own, values = heads.runs(cut.rank), heads.times(scan.value_size)
    qkv = _columns(key_heads, scan.key_size) + _columns(key_heads, scan.key_size, keys)
    qkv += tuple(columns for run in own for columns in _columns(run, scan.value_size, 2 * keys))
    norm, normed = cut.norm(mixer.norm, values)
    assert normed, "the norm is of each head"
    return GatedDelta(
        qkv=cut.rows(mixer.qkv, qkv),
        gate=cut.rows(mixer.gate, values.runs(cut.rank)),
        beta=cut.rows(mixer.beta, own),
        step=cut.rows(mixer.step, own),
        convolution=cut.convolution(mixer.convolution, qkv),
        scan=replace(
            scan,
            key_heads=len(key_heads),
            value_heads=heads.size(cut.rank),
            decay_rate=cut.vector(scan.decay_rate, own),
            step_bias=cut.vector(scan.step_bias, own),
        ),
        norm=norm,
        output=cut.split(mixer.output, values),
    )


def _mamba2(cut: Cutter, mixer: Mamba2) -> Mamba2 | None:
    scan = mixer.scan
    if not (divided := _grouped_heads(cut, scan.heads, scan.groups)):
        return None
    heads, groups = divided
    own, columns = heads.runs(cut.rank), heads.times(scan.head_size)
    xbc = columns.runs(cut.rank)
    for offset in (columns.width, columns.width + scan.groups * scan.state_width):
        xbc += _columns(groups, scan.state_width, offset)
    norm, normed = cut.norm(mixer.norm, columns)
    return Mamba2(
        xbc=cut.rows(mixer.xbc, xbc),
        gate=cut.rows(mixer.gate, columns.runs(cut.rank)),
        step=cut.rows(mixer.step, own),
        convolution=cut.convolution(mixer.convolution, xbc),
        scan=replace(
            scan,
            heads=heads.size(cut.rank),
            groups=len(groups),
            decay_rate=cut.vector(scan.decay_rate, own),
            step_bias=cut.vector(scan.step_bias, own),
            skip=cut.vector(scan.skip, own),
        ),
        norm=norm,
        output=cut.split(mixer.output, normed),
    )
