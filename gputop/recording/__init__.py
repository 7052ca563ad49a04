"""The file that holds saved snapshots: writing it, and reading it from any position."""

GZIP_WBITS = 31  # tells zlib to use gzip's header and trailer, and the largest window
