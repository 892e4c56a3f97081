"""The conformance suite: every test here runs for every entry under operators/. See docs/testing.md."""
