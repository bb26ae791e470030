from tillerman_cli.main import main

main()
