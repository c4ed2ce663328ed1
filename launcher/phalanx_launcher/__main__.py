"""`python -m phalanx_launcher`, which is the `phalanx` command where that is not installed."""

from phalanx_launcher.commands.cli import main

if __name__ == "__main__":
    main(prog_name="phalanx")
