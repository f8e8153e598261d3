"""What several back ends share: eager operators, step tables, affine weights and memory sizing."""
