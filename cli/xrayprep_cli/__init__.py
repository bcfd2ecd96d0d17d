"""The xrayprep command line: each command parses, calls the library and prints."""
