"""Short programs on the public interface, to copy and change. See docs/research.md."""
