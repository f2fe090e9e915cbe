"""Write picks as the files that other programs read.

\b
Example:
  heurcache export miopen net.txt --arch MI300X --db ~/.config/miopen
"""
