"""Which weights train, how they are grouped, and whether they are solved for or trained by gradient steps."""
