"""The router: validates, queues and schedules requests, and fans each step out. Internal; imports no torch."""
