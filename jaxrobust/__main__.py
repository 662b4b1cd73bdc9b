from jaxrobust.cli import run

run()
