"""Keeps late imports of torch and transformers to one thread at a time."""

import threading

# transformers swaps its own module while importing, so a second thread can get an empty one.
IMPORTING = threading.Lock()
