"""How fp8 pools and quantised matrices are laid out in memory."""
