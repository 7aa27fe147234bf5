from paceline.services.cli.main import main

main()
