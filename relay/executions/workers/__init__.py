"""What `relay worker` runs. `Worker` is the plan, and a `Dispatcher` carries it out."""
