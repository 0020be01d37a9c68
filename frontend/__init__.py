"""HTTP. Each dialect parses its wire format into one Request, and renders Chunks back into it."""
