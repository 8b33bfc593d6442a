from bagshift.cli.app import main

main()
