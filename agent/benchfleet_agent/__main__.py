from benchfleet_agent.main import main

main()
