"""Pure decisions: settings, stored state and a snapshot go in; a verdict with reasons comes out."""
