"""Still pictures, read with Pillow."""
