"""`tillerman doctor`. Each check is a pure function of what was seen."""
