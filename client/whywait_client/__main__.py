from whywait_client.cli import main

main(prog_name="whywait")
