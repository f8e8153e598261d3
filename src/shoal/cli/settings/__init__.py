"""The settings of `shoal serve`, from its flags, SHOAL_* variables and shoal.toml."""
