"""One module for each command: files in, files out."""
