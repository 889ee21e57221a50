"""Fixtures and stand-alone servers that the tests share."""
