"""Videos, read with PyAV."""
