from regraft.cli.app import main

main()
