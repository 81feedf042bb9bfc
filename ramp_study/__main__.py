from ramp_study.cli.app import main

main()
