"""From files and a question to a request: page choice, fitting and verbatim messages."""
