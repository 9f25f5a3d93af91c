"""What a call is: the table of options, their checks, masks and dropout."""
