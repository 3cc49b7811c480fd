"""The tuned local path: cached prefixes, batched decoding and fast layers."""
