"""The definition of every op, and the traced arrays that build programs from them."""
