from diffoseg.cli.main import main

main()
