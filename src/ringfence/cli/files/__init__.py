"""The user's files: finding, reading and replacing them."""
