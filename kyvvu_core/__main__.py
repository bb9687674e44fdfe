from kyvvu_core.cli import app

app(prog_name="kyvvu")
