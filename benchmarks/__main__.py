from benchmarks.runner.cli import main

main(prog_name="make bench ARGS=")
