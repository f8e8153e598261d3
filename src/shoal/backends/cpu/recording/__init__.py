"""The `Ops` of the CPU back end. Each operator records kernel calls for later replay, and computes nothing itself."""
