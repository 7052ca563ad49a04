"""One screen for each page and each dialog, with its keys."""
