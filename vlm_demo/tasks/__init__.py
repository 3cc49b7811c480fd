"""What users ask for, independent of the page and the command line."""
