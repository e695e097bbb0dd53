"""What a process may use of its machine, and how it shows that it is alive."""
