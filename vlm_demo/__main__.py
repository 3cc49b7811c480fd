from vlm_demo.cli.process import run

run()
