"""The `dataselect` command: options in, one library call, rendering out."""
