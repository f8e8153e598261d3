"""What several back ends share: memory sizing, step tables, expert routing and weight formats."""
