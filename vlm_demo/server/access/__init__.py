"""Who may reach what: one layer in front of every route."""
