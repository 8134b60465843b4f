from inprocess.cli import main

main(prog_name="inprocess")
