"""The checks, one topic a file. A new file is found without being listed anywhere."""
