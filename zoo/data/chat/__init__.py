"""Chat data: a template's text, its ids and targets, their files, and rows packed with them."""
