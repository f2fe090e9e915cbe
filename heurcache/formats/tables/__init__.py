"""Tables of timings, as CSV, TSV or JSON Lines.

Reading goes through these modules in turn. `rows` splits a file into rows of text, `table` stores
them as columns and works out what the cells mean, and `measurements` makes records of them.
"""
