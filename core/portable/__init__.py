"""What the stages and job scripts share with trainwright itself. Python 3.8's standard library only."""
