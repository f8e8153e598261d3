"""Which tokens each step computes, on which replica, and in which KV pages. There are no tensors here."""
