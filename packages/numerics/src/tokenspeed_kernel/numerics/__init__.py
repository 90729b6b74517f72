"""Op definitions, reference kernels and verification. Import the module you need: nothing is re-exported here."""
