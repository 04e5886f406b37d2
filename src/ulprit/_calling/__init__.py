"""One call of a kernel: in poisoned memory, with the state of the process put back afterwards."""
