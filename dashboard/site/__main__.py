from dashboard.site.cli import main

main(prog_name="whywait")
