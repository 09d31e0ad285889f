from freshrank.cli import main

main()
