"""How a cluster forms: finding a head, proving the token, and starting Ray on each machine."""
