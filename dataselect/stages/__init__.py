"""One file per stage: the only place where the maths meets the work directory."""
