"""What the monitor notices while a run goes. docs/monitor.md gives each rule."""
