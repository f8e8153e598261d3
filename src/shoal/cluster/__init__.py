"""One model over several machines, on Ray. Only `head`, `node` and `daemon` import it, after `runtime.configure`."""
