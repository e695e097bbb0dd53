"""The operators, one module for each family. Importing this package registers them all."""
