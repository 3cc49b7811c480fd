"""The pages behind an answer: their list, their dialog, and what is drawn on them."""
