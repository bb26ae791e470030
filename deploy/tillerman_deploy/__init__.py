"""Adoption: `init`, `doctor`, `lossless` and `release`, and the files that go onto hosts. Internal."""
