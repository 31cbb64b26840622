from dataselect_cli.main import main

main()
