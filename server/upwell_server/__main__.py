from upwell_server.cli import main

main()
