"""What a call is: the table of options, their checks, masks, dropout and traced functions."""
