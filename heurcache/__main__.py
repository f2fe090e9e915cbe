from heurcache.cli import main

main()
