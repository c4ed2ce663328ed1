"""Log formatting and OTLP trace export, set up in every process."""
