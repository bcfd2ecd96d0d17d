"""`report`: pages for people, made from a station's record."""
