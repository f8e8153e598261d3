"""Flash attention over paged keys and values.

A query goes through the context in segments, with an online softmax. That starts afresh with each partition of four
segments, and the partitions' results are merged in order. Both are anchored at absolute positions, so the bits are the
same whether one task takes all of a query's partitions, as in prefill, or each has its own, as in a long decode. The
number of queries in a tile decides only what stays in registers.
"""
