"""Events in; incidents and messages out."""
