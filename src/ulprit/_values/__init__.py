"""Arrays of any framework, nested containers, and the arguments of a call."""
