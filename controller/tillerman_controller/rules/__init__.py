"""The decisions that hold for every topology. No I/O."""
