"""`python -m farside_server` is the `farside` command."""

from farside_server.cli import main

if __name__ == "__main__":
    main()
