"""What runs inside a job, where there is only the Python that trains. `launch.py --job MODULE` starts each."""
