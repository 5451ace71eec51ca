from chronorec.tools.cli import main

main()
