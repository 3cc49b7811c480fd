"""Requests in, events out. The only package that uses torch."""

import threading

# Held for each late import of torch or transformers.
# transformers swaps its own module while importing, so a second thread can get an empty one.
IMPORTING = threading.Lock()
