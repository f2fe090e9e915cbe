"""Other tuners' files. To read one more, write its `Tuner` and list it in `gathering.TUNERS`."""
