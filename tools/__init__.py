"""Scripts for those who maintain heurcache. Run them from a clone that is installed with `-e`."""
