from opbench.cli import main

main()
