"""Every file that another program writes or reads. `reading` is the way in."""
