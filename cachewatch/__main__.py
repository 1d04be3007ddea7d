from cachewatch.cli import main

main()
