"""Every setting, declared once, as a field of a frozen dataclass.

Its flag, environment variable, help and row in the manual follow from that field, and the launcher, the router and the
shards all read it there.
"""
